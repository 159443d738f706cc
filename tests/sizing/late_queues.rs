//! A task that registers its queue late hears of the channels that were lost meanwhile.

use crate::cluster::*;
use crate::job::SECOND;
use taskwire::{AsyncClient, Channel, ClientConfig, IConnection, LostReason, ServerConfig, TaskId};

const SOURCE: TaskId = TaskId(1);
const LATE: TaskId = TaskId(2);

#[test]
fn it_gets_one_lost_with_the_reason_whatever_ended_the_channel() {
    type Cause = fn(&mut Cluster, &AsyncClient, &mut Option<Channel>);
    let causes: [(LostReason, Cause); 7] = [
        (LostReason::NoQueue, |_, _, _| {}),
        (LostReason::NoQueue, |_, _, channel| channel.take().unwrap().finish().unwrap()),
        (LostReason::Aborted, |_, _, channel| channel.take().unwrap().abort()),
        (LostReason::Aborted, |_, client, _| client.abort()),
        (LostReason::Abandoned, |_, _, channel| *channel = None),
        (LostReason::SessionExpired, |cluster, _, _| cluster.network.power_off(cluster.hosts[0])),
        (LostReason::Evicted, |cluster, _, _| assert_eq!(cluster.server.evict("early"), 1)),
    ];
    for (reason, cause) in causes {
        let mut cluster = Cluster::new(ServerConfig::new());
        let client = cluster.connect(ClientConfig::new().name("early"));
        let mut channel = client.channel(SOURCE, LATE).ok();
        cluster.settle();
        cause(&mut cluster, &client, &mut channel);
        cluster.network.run_for(100 * SECOND);
        assert!(cluster.server.stats().channels.is_empty(), "{reason:?} has left a place taken");

        let queue = cluster.queue(LATE);
        assert_eq!(cluster.drain(&queue), [(SOURCE, Seen::Lost(reason))]);
        drop(queue);
        assert_eq!(take(&cluster.queue(LATE)), []);
    }
}

fn miss(cluster: &mut Cluster, client: &AsyncClient, source: TaskId) {
    let mut channel = client.channel(source, LATE).unwrap();
    channel.try_send(b"row").unwrap();
    cluster.network.run_for(40 * SECOND);
    assert_eq!(channel.lost_reason(), Some(LostReason::NoQueue));
}

#[test]
fn the_loss_comes_before_the_next_channel_of_the_same_tasks() {
    let mut cluster = Cluster::new(ServerConfig::new());
    let client = cluster.client();
    miss(&mut cluster, &client, SOURCE);
    let mut channel = client.channel(SOURCE, LATE).unwrap();
    channel.try_send(b"again").unwrap();
    channel.finish().unwrap();
    cluster.settle();
    let queue = cluster.queue(LATE);
    let whole = [Seen::Lost(LostReason::NoQueue), Seen::Message(b"again".to_vec()), Seen::End];
    assert_eq!(from_source(&cluster.drain(&queue), SOURCE), whole);
}

#[test]
fn the_server_remembers_as_many_of_the_latest_as_it_has_places() {
    let mut cluster = Cluster::new(ServerConfig::new().max_channels(3));
    let client = cluster.client();
    (0..10).for_each(|source| miss(&mut cluster, &client, TaskId(source)));
    assert_eq!(take(&cluster.queue(LATE)), [7, 8, 9].map(|source| (TaskId(source), Seen::Lost(LostReason::NoQueue))));
}

#[test]
fn a_new_epoch_does_not_hear_of_the_old_ones_losses() {
    let mut cluster = Cluster::new(ServerConfig::new());
    let client = cluster.client();
    miss(&mut cluster, &client, SOURCE);
    // This one is lost by the change itself.
    let _waiting = client.channel(TaskId(3), LATE).unwrap();
    cluster.settle();
    cluster.server.set_epoch(1).unwrap();
    cluster.settle();
    assert_eq!(take(&cluster.queue(LATE)), []);
}

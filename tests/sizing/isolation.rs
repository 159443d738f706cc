//! What one task or channel leaves for the others.

use crate::cluster::*;
use taskwire::{Channel, ClientConfig, Delivery, ServerConfig, TaskId, TaskQueue};

const KIB: usize = 1024;

fn top_up(channel: &mut Channel, len: usize) {
    let payload = vec![7; len];
    while channel.try_send(&payload).inspect_err(|error| assert!(error.is_full(), "{error}")).is_ok() {}
}

/// Returns how many bytes a consumer that keeps up gets in that many round trips.
fn stream(cluster: &mut Cluster, (channel, queue): &mut (Channel, TaskQueue), round_trips: u32) -> usize {
    let mut bytes = 0;
    for _ in 0..4 * round_trips {
        top_up(channel, KIB);
        while let Ok(Delivery::Batch(batch)) = queue.try_recv() {
            bytes += batch.len() * KIB;
        }
        cluster.network.run_for(ROUND_TRIP / 4);
    }
    bytes
}

#[test]
fn tasks_that_start_and_then_stall_leave_a_live_one_its_rate() {
    let rate_beside = |stalled: u32| {
        let config = ServerConfig::new().guaranteed_window(4 * KIB).max_window(32 * KIB).budget(4096 * KIB);
        let mut cluster = Cluster::new(config);
        let client = ClientConfig::new().guaranteed_buffer(64 * KIB).max_buffer(64 * KIB);
        let client = cluster.connect(client);
        let open = |cluster: &Cluster, task| (client.channel(task, task).unwrap(), cluster.queue(task));
        let mut tasks = Vec::new();
        for task in 1..=stalled {
            let mut task = open(&cluster, TaskId(task));
            stream(&mut cluster, &mut task, 6);
            top_up(&mut task.0, KIB);
            tasks.push(task);
        }
        cluster.settle();
        let mut live = open(&cluster, TaskId(0));
        stream(&mut cluster, &mut live, 50);
        stream(&mut cluster, &mut live, 50)
    };
    let (alone, beside) = (rate_beside(0), rate_beside(300));
    assert!(10 * beside >= 7 * alone, "{beside} bytes, and {alone} alone");
}

#[test]
fn a_busy_consumer_takes_as_many_bytes_from_each_input_whatever_its_messages_and_link() {
    let mut cluster = Cluster::new(ServerConfig::new());
    let queue = cluster.queue(TaskId(0));
    let (remote, local) = (cluster.client(), cluster.server.local_client());
    let inputs = [(&remote, KIB), (&local, KIB), (&remote, 20 * KIB), (&local, 100 * KIB)];
    let open = |source: usize| inputs[source].0.channel(TaskId(source as u32), TaskId(0)).unwrap();
    let (mut channels, mut taken) = ([0, 1, 2, 3].map(open), [0; 4]);
    for turn in 0..600 {
        channels.iter_mut().zip(inputs).for_each(|(channel, (_, len))| top_up(channel, len));
        cluster.network.run_for(2 * ROUND_TRIP);
        if let Ok(Delivery::Batch(batch)) = queue.try_recv()
            && turn >= 100
        {
            taken[batch.source().0 as usize] += batch.iter().map(<[u8]>::len).sum::<usize>();
        }
    }
    let (least, most) = (taken.iter().min().unwrap(), taken.iter().max().unwrap());
    assert!(3 * least > 2 * most, "{taken:?}");
}

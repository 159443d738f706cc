//! A server at a limit refuses, and has room again when something ends.

use crate::mock::Peer;
use crate::rig::*;
use crate::support::{DEADLINE, next, take_payloads, wait_until};
use taskwire::{Delivery, IConnection, LostReason, Outbound, TaskId};

#[test]
fn a_connection_above_the_limit_is_closed_and_its_client_gets_in_once_there_is_room() {
    let rig = Rig::new(server_config().max_connections(2));
    let mut occupants = vec![Peer::join(rig.server.local_addr()), Peer::connect(rig.server.local_addr())];
    Peer::connect(rig.server.local_addr()).expect_hang_up();
    assert_eq!((rig.server.stats().connections, rig.server.stats().rejected_connections), (2, 1));

    let client = rig.client();
    wait_until("the client is turned away", || rig.server.stats().rejected_connections > 1);
    occupants.pop();
    assert_flows(&client, &rig.queue);
}

#[test]
fn a_session_above_the_limit_is_refused_and_one_within_it_still_resumes() {
    let rig = Rig::new(server_config().max_sessions(1));
    let first = rig.client();
    assert_flows(&first, &rig.queue);
    rig.unplug();
    let second = rig.context.connect_async(rig.server.local_addr()).unwrap();
    wait_until("the second is refused", || second.is_closed());
    assert_eq!(reason_of(second.close(DEADLINE).unwrap_err().error()), LostReason::SessionLimit);
    assert_eq!(rig.server.stats().rejected_connections, 1);

    rig.plug_in();
    assert_flows(&first, &rig.queue);
    first.close(DEADLINE).unwrap();
    assert!(matches!(next(&rig.queue), Delivery::End(_)));
    wait_until("the session is gone", || rig.server.stats().sessions == 0);
    assert_flows(&rig.client(), &rig.queue);
}

#[test]
fn a_channel_above_the_limit_fails_alone_whichever_client_opens_it() {
    let rig = Rig::new(server_config().max_channels(2));
    let clients = [rig.client(), rig.client()];
    let open = |client: usize, source| {
        let mut channel = clients[client].channel(TaskId(source), TASK).unwrap();
        channel.send(b"first").unwrap();
        channel.flush(DEADLINE).map(|()| channel)
    };
    let [finishing, _staying] = [10, 11].map(|source| open(0, source).unwrap());
    take_payloads(&rig.queue, 2);
    for client in [0, 1] {
        let mut extra = clients[client].channel(TaskId(12), TASK).unwrap();
        wait_until("it is refused", || extra.lost_reason().is_some());
        assert_eq!(reason_of(extra.send(b"never").unwrap_err().error()), LostReason::ChannelLimit);
        clients[client].flush(DEADLINE).unwrap();
        assert!(!clients[client].is_closed());
    }

    finishing.finish().unwrap();
    assert!(matches!(next(&rig.queue), Delivery::End(_)));
    open(1, 12).unwrap();
    assert_eq!(take_payloads(&rig.queue, 1), [b"first"]);
}

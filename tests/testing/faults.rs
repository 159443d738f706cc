//! What each fault looks like to a client and a server.

use crate::{HOUR, Link, SECOND};
use std::time::Duration;
use taskwire::testing::Network;
use taskwire::{Delivery, Error, IConnection, LostReason};

fn loss(delivery: Delivery) -> LostReason {
    if let Delivery::Lost(lost) = delivery { lost.reason().clone() } else { panic!("{delivery:?}") }
}

#[test]
fn a_cut_costs_one_resume_and_latency_applies_to_old_and_new_connections() {
    let mut link = Link::new(1);
    assert_eq!(link.time_to_cross(), Duration::from_millis(1));
    link.network.set_latency(link.far, link.near, SECOND);
    link.network.run_for(SECOND);
    assert_eq!(link.time_to_cross(), SECOND);
    link.network.cut(link.near, link.far);
    assert!(link.time_to_cross() >= 3 * SECOND);
    assert_eq!(link.resumes(), 1);
}

#[test]
fn a_short_silence_only_delays_a_longer_one_needs_a_resume_and_the_longest_ends_the_session() {
    type Switch = fn(&mut Link);
    let partition: [Switch; 2] = [|it| it.network.partition(it.near, it.far), |it| it.network.heal(it.far, it.near)];
    let suspension: [Switch; 2] = [|it| it.network.suspend(it.far), |it| it.network.resume(it.far)];
    for [begin, end] in [partition, suspension] {
        let mut link = Link::new(1);
        for (seconds, resumes) in [(3, 0), (30, 1)] {
            begin(&mut link);
            link.channel.try_send(b"held up").unwrap();
            link.network.run_for(seconds * SECOND);
            assert!(link.queue.try_recv().is_err());
            end(&mut link);
            assert!(matches!(link.next(), Delivery::Batch(_)));
            link.network.run_for(20 * SECOND);
            assert_eq!(link.resumes(), resumes);
        }
        begin(&mut link);
        link.network.run_for(100 * SECOND);
        assert_eq!(link.client.lost_reason(), Some(LostReason::SessionExpired));
    }
}

#[test]
fn a_partition_spares_other_hosts() {
    let mut link = Link::new(1);
    let third = link.network.host("third");
    let client = link.network.context(third).connect_async("far:7000").unwrap();
    link.network.partition(third, link.far);
    link.network.run_for(5 * SECOND);
    link.time_to_cross();
    assert!(client.stats().last_failure.unwrap().contains("timed out"));
}

#[test]
fn a_kill_is_seen_at_once_and_a_power_failure_only_by_its_silence() {
    for (crash, is_quick, failure) in
        [(Network::kill as fn(&mut _, _), true, "refused"), (Network::power_off, false, "timed out")]
    {
        let mut link = Link::new(1);
        crash(&mut link.network, link.far);
        link.network.run_for(SECOND);
        assert_eq!(link.client.stats().connections == 0, is_quick);
        link.network.run_for(20 * SECOND);
        assert!(link.client.stats().last_failure.unwrap().contains(failure));

        let _successor = link.network.context(link.far).bind("far:7000").unwrap();
        link.network.run_for(5 * SECOND);
        assert_eq!(link.client.lost_reason(), Some(LostReason::ServerRestarted));
    }
}

#[test]
fn a_killed_host_says_no_goodbye_and_its_old_handles_stay_dead() {
    let Link { mut network, near, server, client, channel, queue, .. } = Link::new(1);
    let (context, started) = (network.context(near), network.clock().now());
    let task = network.spawn(near, async move {
        let _dropping_it_would_tell_the_server = channel;
        std::future::pending::<()>().await;
    });
    network.run_for(SECOND);
    network.kill(near);
    assert_eq!(network.block_on(SECOND, task), Ok(None));
    client.abort();

    let _restarted = network.context(near);
    assert!(matches!(context.connect_async("far:7000"), Err(Error::Closed)));
    assert!(matches!(context.bind("near:7000"), Err(Error::Closed)));
    assert_eq!(loss(network.block_on(HOUR, queue.recv_async()).unwrap().unwrap()), LostReason::SessionExpired);
    assert!(network.clock().now() - started >= 60 * SECOND && server.stats().sessions == 0);
}

#[test]
fn random_faults_break_and_damage_connections_until_they_are_turned_off() {
    let mut link = Link::new(1);
    link.network.set_random_faults(Some(SECOND));
    for _ in 0..1000 {
        link.time_to_cross();
        link.network.run_for(SECOND / 10);
    }
    assert!(link.resumes() > 20 && link.server.stats().checksum_failures > 0, "{:?}", link.server.stats());
    link.network.set_random_faults(None);
    // A fault may still lie ahead on the present connection.
    link.network.run_for(600 * SECOND);
    let resumes = link.resumes();
    link.network.run_for(600 * SECOND);
    assert_eq!(link.resumes(), resumes);
}

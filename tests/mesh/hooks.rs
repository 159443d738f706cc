//! Adding to settings and hooks that somebody else has made.

use crate::support::{DEADLINE, serve, wait_until};
use std::sync::{Arc, Mutex};
use taskwire::{ClientConfig, IConnection, LinkChange, LinkConfig, LinkEvent, ServerConfig};

type Log = Arc<Mutex<Vec<(&'static str, LinkChange)>>>;

fn logging(log: &Log, name: &'static str) -> impl Fn(&LinkEvent) + use<> {
    let log = log.clone();
    move |event| log.lock().unwrap().push((name, event.change().clone()))
}

#[test]
fn a_further_hook_runs_after_the_first_and_the_other_settings_stay() {
    let (log, link) = (Log::default(), LinkConfig::new().job("ours"));
    let (context, server) = serve(ServerConfig::new().link(link.clone()).map_link(|link| link.epoch(3)));
    let config = ClientConfig::new().link(link.on_event(logging(&log, "first")));
    let config = config.map_link(|link| link.epoch(3).also_on_event(logging(&log, "second")));
    let _client = context.connect_async_with(server.local_addr(), config).unwrap();
    wait_until("both have run", || *log.lock().unwrap() == [("first", LinkChange::Up), ("second", LinkChange::Up)]);
}

#[test]
fn a_hook_that_is_added_to_a_server_hears_of_its_old_sessions_and_goes_with_it() {
    let log = Log::default();
    let (context, server) = serve(ServerConfig::new().link(LinkConfig::new().on_event(logging(&log, "first"))));
    let client = context.connect_async(server.local_addr()).unwrap();
    wait_until("it is connected", || client.stats().connections == 1);
    server.also_on_event(logging(&log, "second"));
    client.close(DEADLINE).unwrap();
    let expected = [("first", LinkChange::Up), ("first", LinkChange::Closed), ("second", LinkChange::Closed)];
    wait_until("both have run", || *log.lock().unwrap() == expected);

    server.close(DEADLINE).unwrap();
    server.also_on_event(logging(&log, "late"));
    assert_eq!(Arc::strong_count(&log), 1);
}

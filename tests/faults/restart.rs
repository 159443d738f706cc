//! Servers that come back as new ones.

use crate::replace_client::replace;
use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, serve, take_payloads, wait_until};
use std::collections::HashSet;
use std::time::Duration;
use taskwire::{
    AsyncClient, Context, Delivery, IConnection, LinkChange, LostReason, Outbound, Routes, Server, TaskId, TaskMessage,
    TaskQueue,
};

#[test]
fn the_manual_shows_the_tested_way_to_replace_a_client() {
    assert!(include_str!("../../docs/recovery.md").contains(include_str!("replace_client.rs")));
}

#[test]
fn a_sender_that_was_blocked_when_its_server_restarted_is_told_and_goes_on_through_a_new_client() {
    let mut rig = Rig::new(server_config());
    let routes = Routes::new();
    routes.insert(TASK, rig.client());
    let sender = std::thread::spawn({
        let (routes, bulk) = (routes.clone(), TaskMessage::new(SOURCE, TASK, vec![0; 30_000]));
        move || (0..10_000).find_map(|_| routes.send_timeout(bulk.clone(), DEADLINE).err()).unwrap()
    });
    wait_until("the task is paused", || !routes.available(TASK));
    rig.restart();
    let error = sender.join().unwrap();
    assert_eq!(reason_of(error.error()), LostReason::ServerRestarted);

    replace(&rig.context, &routes, TASK, rig.proxy.address()).unwrap();
    routes.send(error.into_inner().unwrap()).unwrap();
    assert_eq!(take_payloads(&rig.queue, 1), [[0; 30_000]]);
    assert!(routes.available(TASK), "the old server's pause still stands");
}

#[test]
fn a_message_sent_while_the_server_reboots_reaches_the_new_one() {
    let mut rig = Rig::new(server_config());
    let routes = Routes::new();
    routes.insert(TASK, rig.client());
    assert_flows(&routes.get(TASK).unwrap(), &rig.queue);
    rig.proxy.set_target(None);
    rig.server.close(DEADLINE).unwrap();
    wait_until("the client hears of it", || !routes.available(TASK));

    let dials = rig.proxy.connections_accepted();
    assert_eq!(replace(&rig.context, &routes, TASK, rig.proxy.address()).unwrap(), 0);
    routes.send(message("during the outage")).unwrap();
    wait_until("dials have failed", || rig.proxy.connections_accepted() > dials + 1);
    rig.restart();
    assert_eq!(take_payloads(&rig.queue, 1), [b"during the outage"]);
}

#[test]
fn the_first_send_after_an_unnoticed_restart_fails_openly() {
    let mut rig = Rig::new(server_config());
    let client = rig.client();
    assert_flows(&client, &rig.queue);
    rig.restart();
    let accepted = client.send(message("into the void")).is_ok();
    let error = client.close(DEADLINE).unwrap_err();
    assert_eq!(reason_of(error.error()), LostReason::ServerRestarted);
    assert_eq!(error.not_sent() + error.unconfirmed(), u64::from(accepted));
}

#[test]
fn a_worker_that_waits_for_its_peers_without_sending_hears_of_a_restart() {
    let mut rigs = [(); 3].map(|()| Rig::new(server_config()));
    let events = [(); 3].map(|()| Events::default());
    rigs[2].unplug();
    let _clients = [0, 1, 2].map(|peer| rigs[peer].client_with(client_config(events[peer].watch(quiet_link()))));
    events[0].wait_for(&LinkChange::Up);
    rigs[0].restart();
    rigs[2].plug_in();
    events[0].wait_for(&LinkChange::Lost(LostReason::ServerRestarted));
    events[1..].iter().for_each(|events| events.wait_for(&LinkChange::Up));
}

/// Greets every peer with its life's number, again through each client that replaces a lost one.
struct Worker {
    name: (u8, u8),
    context: Context,
    _server: Server,
    queue: TaskQueue,
    clients: [Option<AsyncClient>; 3],
    heard: HashSet<(u8, u8)>,
}

impl Worker {
    fn start(id: usize, life: u8, addresses: &[Proxy; 3]) -> Self {
        let (context, server) = serve(server_config());
        let queue = server.register_queue(TASK).unwrap();
        addresses[id].set_target(Some(server.local_addr()));
        Self { name: (id as u8, life), context, _server: server, queue, clients: [const { None }; 3], heard: [].into() }
    }

    fn greet(&mut self, peer: usize, addresses: &[Proxy; 3]) {
        if self.clients[peer].as_ref().is_none_or(IConnection::is_closed) {
            let client = self.context.connect_async_with(addresses[peer].address(), client_config(quiet_link()));
            let greeting = TaskMessage::new(TaskId(self.name.0.into()), TASK, vec![self.name.0, self.name.1]);
            self.clients[peer].insert(client.unwrap()).send(greeting).unwrap();
        }
        while let Ok(delivery) = self.queue.try_recv() {
            if let Delivery::Batch(batch) = delivery {
                self.heard.extend(batch.iter().map(|name| (name[0], name[1])));
            }
        }
    }
}

#[test]
fn a_mesh_converges_whichever_step_of_its_start_a_worker_crashes_at() {
    for steps_before_crash in 0..=9 {
        let addresses = [(); 3].map(|()| Proxy::without_target());
        let mut workers = [0, 1, 2].map(|id| Worker::start(id, 0, &addresses));
        for step in 0..steps_before_crash {
            workers[step % 3].greet(step / 3, &addresses);
            workers[step % 3].clients[step / 3].as_ref().unwrap().flush(DEADLINE).unwrap();
        }
        let victim = steps_before_crash % 3;
        addresses[victim].set_target(None);
        addresses[victim].cut();
        _ = workers[victim].context.shutdown(Duration::ZERO);
        workers[victim] = Worker::start(victim, 1, &addresses);

        let living: HashSet<_> = workers.iter().map(|worker| worker.name).collect();
        wait_until("each worker has heard from every living one", || {
            (0..9).for_each(|step| workers[step % 3].greet(step / 3, &addresses));
            workers.iter().all(|worker| worker.heard.is_superset(&living))
        });
        assert_eq!(workers[victim].heard, living, "the new life heard from its old one");
        workers.iter().for_each(|worker| _ = worker.context.shutdown(Duration::ZERO));
    }
}

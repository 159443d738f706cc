//! What the mesh discards is reported, until the engine forgives it.

use crate::kit::*;
use crate::support::DEADLINE;
use crate::support::proxy::Proxy;
use taskwire::mesh::Error;
use taskwire::{AsyncClient, Outbound, TaskId, TaskMessage};

/// A worker with a message for a peer that never answers.
struct Stuck {
    worker: Worker,
    client: AsyncClient,
    proxies: [Proxy; 2],
}

impl Stuck {
    fn new() -> Self {
        let (worker, proxies) = (Worker::new("a"), [(); 2].map(|()| Proxy::without_target()));
        worker.update(0, [worker.entry(), ("b".into(), proxies[0].address())]).unwrap();
        let client = worker.client("b").unwrap();
        client.send(TaskMessage::new(TaskId(1), TASK, "stuck")).unwrap();
        Self { worker, client, proxies }
    }

    fn move_peer(&self, epoch: u64, to: usize) {
        self.worker.update(epoch, [self.worker.entry(), ("b".into(), self.proxies[to].address())]).unwrap();
    }

    #[track_caller]
    fn expect_undelivered(&self) {
        assert_eq!(self.client.flush(DEADLINE).unwrap_err().not_sent(), 1);
        let error = self.worker.close(DEADLINE).unwrap_err();
        assert!(matches!(&error, Error::Undelivered { name, cause, .. } if name == "b" && cause.not_sent() == 1));
    }
}

const ENDINGS: [fn(&Stuck); 3] = [
    |stuck| stuck.move_peer(0, 1),
    |stuck| stuck.worker.update(0, [stuck.worker.entry()]).unwrap(),
    |stuck| stuck.worker.declare_dead("b").and_then(|()| stuck.worker.redial("b")).unwrap(),
];

#[test]
fn a_client_that_the_mesh_ends_keeps_its_loss() {
    for end in ENDINGS {
        let stuck = Stuck::new();
        end(&stuck);
        stuck.expect_undelivered();
    }
}

#[test]
fn a_loss_outlasts_any_number_of_clients() {
    let stuck = Stuck::new();
    for round in 1..40 {
        stuck.move_peer(0, round % 2);
        let client = stuck.worker.client("b").unwrap();
        (0..2).for_each(|_| client.send(TaskMessage::new(TaskId(1), TASK, "stuck too")).unwrap());
    }
    stuck.worker.declare_dead("b").unwrap();
    stuck.expect_undelivered();
}

#[test]
fn only_the_engine_forgives_a_loss() {
    let pardons: [fn(&Stuck); 3] =
        [|stuck| stuck.client.abort(), |stuck| _ = stuck.client.take_loss().unwrap(), |stuck| stuck.move_peer(1, 0)];
    for (end, forgive) in ENDINGS.into_iter().flat_map(|end| pardons.map(|forgive| (end, forgive))) {
        let stuck = Stuck::new();
        end(&stuck);
        forgive(&stuck);
        stuck.worker.close(DEADLINE).unwrap();
    }
}

#[test]
fn a_mesh_that_is_dropped_forgives_nothing() {
    let Stuck { worker, client, proxies: _proxies } = Stuck::new();
    drop(worker);
    assert_eq!(client.flush(DEADLINE).unwrap_err().not_sent(), 1);
}

#[test]
fn an_idle_peer_that_is_dropped_from_the_table_is_no_loss() {
    let [a, _b] = joined(["a", "b"]);
    let client = a.client("b").unwrap();
    a.update(0, [a.entry()]).unwrap();
    client.flush(DEADLINE).unwrap();
    a.close(DEADLINE).unwrap();
}

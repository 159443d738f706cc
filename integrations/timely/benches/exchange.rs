//! A job that does nothing but exchange, on timely's own TCP, on taskwire over TCP, and on taskwire in shared memory.
//!
//! The clusters stay up and take turns, a short round each, so that the machine's drift affects them alike.

#[path = "../tests/cluster/launch.rs"]
mod launch;

use launch::{Child, Orders, Reservation};
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use taskwire::{LinkConfig, ServerConfig};
use taskwire_timely::Settings;
use timely::dataflow::operators::{Exchange, Input, Inspect, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

#[derive(Clone, Copy)]
struct Case {
    /// Each has one worker.
    processes: usize,
    /// The records that a worker sends in an epoch.
    batch: u64,
    /// The epochs that a worker may leave unfinished when it begins the next.
    ahead: u64,
    epochs_per_round: u64,
}

const CASES: [Case; 5] = [
    Case { processes: 2, batch: 100_000, ahead: 4, epochs_per_round: 80 },
    Case { processes: 3, batch: 100_000, ahead: 4, epochs_per_round: 50 },
    Case { processes: 2, batch: 100_000, ahead: 0, epochs_per_round: 80 },
    // These two are bound by round trips.
    Case { processes: 2, batch: 1000, ahead: 4, epochs_per_round: 2000 },
    Case { processes: 2, batch: 1000, ahead: 0, epochs_per_round: 500 },
];
const TIME_PER_CASE: Duration = Duration::from_secs(8);

fn main() {
    if let Some(Orders { role, process, addresses }) = Orders::received() {
        let config = launch::cluster(process, 1, &addresses);
        let guards = match role.as_str() {
            "tcp" => timely::execute(config, job).unwrap(),
            path => {
                let server = ServerConfig::new().link(LinkConfig::new().shared_memory(path == "host"));
                taskwire_timely::execute_with(config, Settings::new().server(server), job).unwrap()
            }
        };
        return guards.join().into_iter().for_each(Result::unwrap);
    }
    println!("The median in million records a second, and the median of each round's ratio to it, with its quartiles.");
    println!("processes  records/epoch  ahead  rounds  its own  taskwire over TCP    taskwire on one host");
    for case @ Case { processes, batch, ahead, .. } in CASES {
        let mut clusters = ["tcp", "taskwire", "host"].map(|role| Cluster::start(role, processes));
        clusters.iter_mut().for_each(|cluster| _ = cluster.round(case));
        let (start, mut rounds) = (Instant::now(), Vec::new());
        while start.elapsed() < TIME_PER_CASE {
            let (mut rates, first) = ([0.0; 3], rounds.len());
            (first..first + 3).map(|side| side % 3).for_each(|side| rates[side] = clusters[side].round(case));
            rounds.push(rates);
        }
        let (own, count) = (quartiles(rounds.iter().map(|rates| rates[0]))[1] / 1e6, rounds.len());
        let [tcp, host] = [1, 2].map(|side| {
            let [low, ratio, high] = quartiles(rounds.iter().map(|rates| rates[side] / rates[0]));
            format!("{ratio:.2} ({low:.2} to {high:.2})")
        });
        println!("{processes:9}  {batch:13}  {ahead:5}  {count:6}  {own:7.1}  {tcp}  {host}");
        clusters.into_iter().for_each(Cluster::stop);
    }
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

struct Cluster {
    children: Vec<Child>,
    _ports: Vec<Reservation>,
}

impl Cluster {
    fn start(role: &str, processes: usize) -> Self {
        let ports = Reservation::several(processes);
        let children = (0..processes).map(|process| Child::spawn(role, process, &launch::addresses(&ports))).collect();
        Self { children, _ports: ports }
    }

    /// Returns the records a second over all workers.
    fn round(&mut self, Case { batch, ahead, epochs_per_round: epochs, .. }: Case) -> f64 {
        let (workers, start) = (self.children.len() as u64, Instant::now());
        self.children.iter_mut().for_each(|child| child.command(&format!("{epochs} {batch} {ahead}")));
        let received: u64 = self.children.iter().map(|child| child.answer().parse::<u64>().unwrap()).sum();
        assert_eq!(received, workers * epochs * batch);
        received as f64 / start.elapsed().as_secs_f64()
    }

    fn stop(mut self) {
        self.children.iter_mut().for_each(Child::end_commands);
        self.children.iter_mut().for_each(|child| child.outcome().unwrap());
    }
}

/// Deals `u64`s evenly to all workers, which count them.
fn job(worker: &mut Worker) {
    let (mut input, probe, received) = (InputHandle::new(), ProbeHandle::new(), Rc::new(Cell::new(0)));
    let count = received.clone();
    worker.dataflow::<u64, _, _>(|scope| {
        let exchanged = scope.input_from(&mut input).container::<Vec<u64>>().exchange(|&record| record);
        let counted =
            exchanged.inspect_core(move |event| count.set(count.get() + event.map_or(0, |(_, records)| records.len())));
        counted.probe_with(&probe);
    });
    while let Some(command) = launch::next_command() {
        let numbers: Vec<u64> = command.split(' ').map(|number| number.parse().unwrap()).collect();
        let [epochs, batch, ahead] = numbers.try_into().unwrap();
        for _ in 0..epochs {
            (0..batch).for_each(|record| input.send(record));
            input.advance_to(input.time() + 1);
            worker.step();
            worker.step_or_park_while(None, || probe.less_than(&input.time().saturating_sub(ahead)));
        }
        worker.step_or_park_while(None, || probe.less_than(input.time()));
        launch::answer(received.take());
    }
}

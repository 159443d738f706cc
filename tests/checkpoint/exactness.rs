//! Random runs, in which every complete checkpoint has to account for each message exactly once.

use crate::support::{DEADLINE, KIB, loopback};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Checkpoint, Event, Input};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Context, Overtaken, QueueConfig, Reactor, RecvError, ServerConfig, TaskId,
};

const SEEDS: u64 = 150;
const STEPS: usize = 600;

/// Each message starts with its number on its input.
fn number(payload: &[u8]) -> u64 {
    u64::from_le_bytes(*payload.first_chunk().unwrap())
}

struct Source {
    input: Input,
    channel: Option<Channel>,
    sent: u64,
    taken: u64,
    /// For each barrier, how many messages came before it, and what the sender has stored.
    cuts: BTreeMap<Barrier, (u64, Overtaken)>,
    upgradable: Vec<Barrier>,
    /// Whether another channel may follow one that it finishes.
    has_successors: bool,
    /// How many of its ends, still to be taken, another channel follows.
    reopened: u32,
    is_lost: bool,
}

/// What the runs have reached, so that the test cannot pass by completing nothing.
#[derive(Debug, Default)]
struct Reach {
    aligned: u32,
    abandoned: u32,
    stored_by_receiver: u32,
    stored_by_sender: u32,
    cut_by_sender: u32,
}

struct Run<'a> {
    rng: Rng,
    reactor: Reactor,
    client: AsyncClient,
    aligner: Aligner,
    sources: Vec<Source>,
    /// The coordinator's current checkpoint.
    latest: Barrier,
    pending: Option<Barrier>,
    /// How many messages of each source it has.
    snapshot: Option<Vec<u64>>,
    complete: Vec<(Vec<u64>, Checkpoint)>,
    /// The inputs whose `Lost` has come.
    lost: Vec<Input>,
    is_finished: bool,
    reach: &'a mut Reach,
}

impl Run<'_> {
    fn step(&mut self) {
        let index = self.rng.usize(..self.sources.len());
        match self.rng.u32(..100) {
            0..25 => (0..self.rng.u32(1..20)).for_each(|_| self.send(index)),
            25..40 => self.send_barrier(index),
            40..44 => self.upgrade(index),
            44..47 => self.latest = Barrier::new(self.latest.id() + 1),
            47..49 => self.aligner.stop_aligning(),
            49 if self.rng.u32(..4) == 0 => self.aligner.abandon(self.latest),
            50 => {
                let is_followed = self.rng.u32(..4) > 0;
                self.finish(index, is_followed);
            }
            51 if self.rng.u32(..20) == 0 => {
                let source = &mut self.sources[index];
                source.is_lost |= source.channel.take().is_some();
            }
            52..65 => _ = self.reactor.turn(Some(Duration::ZERO)).unwrap(),
            _ => _ = self.receive(),
        }
    }

    fn send(&mut self, index: usize) {
        let source = &mut self.sources[index];
        let mut payload = source.sent.to_le_bytes().to_vec();
        // Now and then one that travels in fragments.
        payload.resize(if self.rng.u32(..100) == 0 { 20 * KIB } else { self.rng.usize(8..400) }, 0);
        match source.channel.as_mut().map(|channel| channel.try_send(&payload)) {
            Some(Ok(())) => source.sent += 1,
            Some(Err(error)) => assert!(error.is_full(), "{error}"),
            None => {}
        }
    }

    fn send_barrier(&mut self, index: usize) {
        let (source, barrier) = (&mut self.sources[index], self.latest);
        let Some(channel) = source.channel.as_mut().filter(|_| !source.cuts.contains_key(&barrier)) else { return };
        let view = if barrier.id() % 2 == 0 && self.rng.bool() {
            channel.try_send_urgent(&barrier.encode())
        } else {
            let sent = channel.try_send_marker(&barrier.encode());
            sent.inspect(|()| source.upgradable.push(barrier)).map(|()| Overtaken::default())
        };
        match view {
            Ok(view) => _ = source.cuts.insert(barrier, (source.sent, view)),
            Err(error) => assert!(error.is_full(), "{error}"),
        }
    }

    fn upgrade(&mut self, index: usize) {
        let source = &mut self.sources[index];
        let (Some(channel), Some(barrier)) = (&mut source.channel, source.upgradable.pop()) else { return };
        if let Ok(view) = channel.try_send_urgent(&barrier.encode()) {
            let (whole, cut) = (view.len(), barrier.cut(view));
            self.reach.cut_by_sender += u32::from(!cut.is_empty() && cut.len() < whole);
            source.cuts.get_mut(&barrier).unwrap().1 = cut;
        }
    }

    fn finish(&mut self, index: usize, is_followed: bool) {
        let source = &mut self.sources[index];
        let Some(channel) = source.channel.take() else { return };
        channel.finish().unwrap();
        if is_followed && source.has_successors {
            source.channel = Some(self.client.channel(source.input.source(), source.input.target()).unwrap());
            source.reopened += 1;
        }
    }

    /// Says whether there was an event.
    fn receive(&mut self) -> bool {
        match self.aligner.try_recv() {
            Ok(Event::Batch(batch)) => {
                let source = &mut self.sources[batch.source().0 as usize];
                assert!(batch.iter().map(number).eq(source.taken..source.taken + batch.len() as u64));
                source.taken += batch.len() as u64;
            }
            Ok(Event::Started(barrier)) => assert_eq!(self.pending.replace(barrier), None),
            Ok(Event::Snapshot { barrier, aligned, .. }) => {
                assert_eq!((self.pending, &self.snapshot), (Some(barrier), &None));
                self.snapshot = Some(self.sources.iter().map(|source| source.taken).collect());
                self.reach.aligned += u32::from(aligned);
            }
            Ok(Event::Complete(checkpoint)) => {
                assert_eq!(self.pending.take(), Some(checkpoint.barrier()));
                self.complete.push((self.snapshot.take().unwrap(), checkpoint));
            }
            Ok(Event::Abandoned { barrier, .. }) => {
                assert_eq!(self.pending.take(), Some(barrier));
                self.snapshot = None;
                self.reach.abandoned += 1;
            }
            Ok(Event::End(end)) => {
                let source = &mut self.sources[end.source().0 as usize];
                if source.reopened > 0 {
                    source.reopened -= 1;
                    self.aligner.add_input(source.input);
                }
            }
            Ok(Event::Lost(lost)) => self.lost.push(Input::new(lost.source(), lost.target())),
            Ok(Event::Finished) => self.is_finished = true,
            Err(RecvError::Empty) => return false,
            other => panic!("unexpected {other:?}"),
        }
        true
    }

    fn drain(&mut self) {
        (0..self.sources.len()).for_each(|index| self.finish(index, false));
        let deadline = Instant::now() + DEADLINE;
        while !self.is_finished {
            let left = deadline.checked_duration_since(Instant::now()).expect("timed out");
            if let Some(input) = self.lost.pop() {
                self.aligner.abandon(self.latest);
                self.aligner.remove_input(input);
            }
            if !self.receive() {
                self.reactor.turn(Some(left)).unwrap();
            }
        }
        assert_eq!(self.pending, None);
        assert!(self.sources.iter().all(|source| source.taken == source.sent));
    }

    /// Checked last, since a sender may upgrade a barrier after its checkpoint is complete.
    fn check(&mut self) {
        for (snapshot, checkpoint) in &self.complete {
            for (source, &in_snapshot) in self.sources.iter().zip(snapshot) {
                // Without this barrier, the source has to have ended cleanly.
                assert!(!source.is_lost || source.cuts.contains_key(&checkpoint.barrier()));
                let ended = (source.sent, Overtaken::default());
                let (before, unsent) = source.cuts.get(&checkpoint.barrier()).unwrap_or(&ended);
                let untaken = checkpoint.in_flight().find(|messages| messages.input() == source.input);
                let stored = untaken.into_iter().flat_map(|messages| messages.iter()).chain(unsent.iter());
                let restored: Vec<_> = (0..in_snapshot).chain(stored.map(number)).collect();
                assert_eq!(restored, Vec::from_iter(0..*before), "{:?} {}", checkpoint.barrier(), source.input);
                self.reach.stored_by_receiver += u32::from(untaken.is_some());
                self.reach.stored_by_sender += u32::from(!unsent.is_empty());
            }
        }
    }
}

fn run(seed: u64, reach: &mut Reach) {
    let mut rng = Rng::with_seed(seed);
    let (context, reactor) = Context::manual().unwrap();
    // Little room, so that both sides have messages to overtake.
    let server = context.bind_with(loopback(), ServerConfig::new().guaranteed_window(4 * KIB).budget(0)).unwrap();
    let config = ClientConfig::new().guaranteed_buffer(8 * KIB).budget(32 * KIB);
    let client = if rng.bool() {
        server.local_client_with(config)
    } else {
        context.connect_async_with(server.local_addr(), config)
    };
    let client = client.unwrap();

    let mut aligner = Aligner::new(AlignerConfig::new());
    let (queues, sources) = (rng.u32(1..=2), rng.u32(1..=4));
    for task in (0..queues).map(TaskId) {
        let queue = server.register_queue_with(task, QueueConfig::new().capacity(4 * KIB)).unwrap();
        aligner.add_queue(&queue, (0..sources).filter(|source| source % queues == task.0).map(TaskId));
    }
    let sources = (0..sources).map(|source| {
        let input = Input::new(TaskId(source), TaskId(source % queues));
        let has_successors = rng.u32(..3) > 0;
        if has_successors {
            aligner.add_input(input);
        }
        let channel = Some(client.channel(input.source(), input.target()).unwrap());
        Source {
            input,
            channel,
            sent: 0,
            taken: 0,
            cuts: BTreeMap::new(),
            upgradable: Vec::new(),
            has_successors,
            reopened: 0,
            is_lost: false,
        }
    });
    let mut run = Run {
        sources: sources.collect(),
        rng,
        reactor,
        client,
        aligner,
        latest: Barrier::new(0),
        pending: None,
        snapshot: None,
        complete: Vec::new(),
        lost: Vec::new(),
        is_finished: false,
        reach,
    };
    (0..STEPS).for_each(|_| run.step());
    run.drain();
    run.check();
}

#[test]
fn every_complete_checkpoint_has_each_message_exactly_once() {
    let mut reach = Reach::default();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        run(seed, &mut reach);
    }
    println!("{reach:?}");
    let Reach { aligned, abandoned, stored_by_receiver, stored_by_sender, cut_by_sender } = reach;
    assert!([aligned, abandoned, stored_by_receiver, stored_by_sender, cut_by_sender].iter().all(|&count| count >= 20));
}

//! Seeded histories of the two ends of the channel protocol, joined by lists in place of a session.
//!
//! No thread, lock or clock takes part. Records and notices stay in order, as a session keeps them, and are delayed at
//! random against everything else.

use super::data::Data;
use super::recv::{self, Common, Item, Key, Resource, Routes, SessionId, Taken, Task, Tasks};
use super::send::{self, Appended, Appender, ChannelRef, Receipt, Sender, longest_in_chunk};
use super::session::limits;
use crate::config::{ClientConfig, QueueConfig, ServerConfig};
use crate::id::{ChannelId, TaskId};
use crate::pool::BufferPool;
use crate::wake::{Wait, Wakes};
use crate::wire::{Ending, FrameBuilder, HEADER_LEN, LinkMessage, Seq, data_frame, messages};
use bytes::Bytes;
use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

const WINDOW: usize = 4096;
const TASKS: u32 = 2;
const SOURCES: u32 = 3;
const CLIENTS: u32 = 2;
const LARGEST: usize = 64 * 1024;

/// What one source sends to one task, over one channel after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sent {
    Message(usize),
    Marker,
    End,
}

struct Server {
    common: Common,
    tasks: Vec<Task>,
    now: Instant,
}

impl Tasks for Server {
    type Task = TaskId;

    fn with_id<T>(&mut self, id: TaskId, act: impl FnOnce(&mut Task, &mut recv::Call<'_>) -> T) -> (TaskId, T) {
        (id, self.with(&id, act))
    }

    fn with<T>(&mut self, id: &TaskId, act: impl FnOnce(&mut Task, &mut recv::Call<'_>) -> T) -> T {
        let call = &mut recv::Call { now: self.now, server: &mut self.common, wakes: &mut Wakes::default() };
        let outcome = act(&mut self.tasks[id.0 as usize], call);
        while let Some((id, resource)) = call.server.common().allocator.next_served() {
            self.tasks[id.0 as usize].on_room(resource, call);
        }
        outcome
    }

    fn with_common<T>(&mut self, act: impl FnOnce(&mut Common, &mut Wakes) -> T) -> T {
        act(&mut self.common, &mut Wakes::default())
    }
}

enum Answer {
    Notice(LinkMessage),
    Ack(Vec<Receipt>),
}

struct Client {
    id: SessionId,
    sender: Sender,
    writers: BTreeMap<(TaskId, TaskId), (ChannelRef, Option<Appender>)>,
    frames: VecDeque<(Vec<u8>, Vec<Receipt>)>,
    answers: VecDeque<Answer>,
    routes: Routes<TaskId>,
}

struct World {
    random: fastrand::Rng,
    config: ServerConfig,
    server: Server,
    clients: Vec<Client>,
    /// What each pair has yet to deliver, and the channel that it is delivering from.
    owed: BTreeMap<(TaskId, TaskId), (VecDeque<Sent>, Option<ChannelId>)>,
    held: Vec<(TaskId, Key)>,
    pool: BufferPool,
}

fn call<T>(now: Instant, act: impl FnOnce(&mut send::Call<'_>) -> T) -> T {
    act(&mut send::Call { now, link_is_quiet: false, wakes: &mut Wakes::default() })
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        // There is a place for every channel that can be open at once, and at times for no finished one beside them.
        let config = ServerConfig::new()
            .link(crate::config::LinkConfig::new().max_message_size(LARGEST))
            .guaranteed_window(WINDOW)
            .budget(random.choice([0, 64 * 1024, 1 << 20]).unwrap())
            .max_channels((CLIENTS * SOURCES * TASKS) as usize * random.usize(1..3));
        let tasks = (0..TASKS).map(|id| Task::new(TaskId(id), &config, false)).collect();
        let mut server = Server { common: Common::new(&config, Waker::noop().clone()), tasks, now: Instant::now() };
        let queue = QueueConfig::new().capacity(random.choice([WINDOW, 16 * WINDOW]).unwrap());
        (0..TASKS).for_each(|id| server.with(&TaskId(id), |task, call| task.register(&queue, call)));
        let pool = BufferPool::default();
        let clients = (0..CLIENTS.into()).map(SessionId).map(|id| {
            let own = ClientConfig::new().guaranteed_buffer(WINDOW).max_buffer(4 * WINDOW).queue_timeout(Duration::MAX);
            let own = own.budget(random.choice([WINDOW, 64 * WINDOW]).unwrap());
            let mut sender = Sender::new(&own, Duration::from_millis(random.u64(..2)));
            call(server.now, |call| sender.learn_limits(Some(limits(&config)), call));
            let routes = server.with_common(|common, wakes| Routes::new(id, &config, pool.clone(), common, wakes));
            Client { id, sender, writers: BTreeMap::new(), frames: VecDeque::new(), answers: VecDeque::new(), routes }
        });
        let clients = clients.collect();
        Self { random, config, server, clients, owed: BTreeMap::new(), held: Vec::new(), pool }
    }

    /// Makes one attempt, as a writer would.
    fn send(&mut self, index: usize) {
        let pair = (TaskId(index as u32 * SOURCES + self.random.u32(..SOURCES)), TaskId(self.random.u32(..TASKS)));
        let Client { sender, writers, .. } = &mut self.clients[index];
        let (name, appender) =
            writers.entry(pair).or_insert_with(|| (sender.open(pair.0, pair.1, true).unwrap(), None));
        let item = match self.random.u8(..16) {
            0 | 1 => Sent::End,
            2 => Sent::Marker,
            3..=5 => Sent::Message(self.random.usize(..=LARGEST)),
            _ => Sent::Message(self.random.usize(..1500)),
        };
        let outcome = call(self.server.now, |call| match item {
            Sent::End => Poll::Ready(sender.end(name, Ending::Finished, call)),
            Sent::Marker => sender.push_marker(name, &[0; 5000], Wait::Never, call),
            Sent::Message(len) if len > longest_in_chunk(WINDOW) => {
                std::task::ready!(sender.admit_message(name, len, len, Wait::Never, call))?;
                Poll::Ready(sender.push_message(name, &Bytes::from(vec![7; len]).into(), call))
            }
            Sent::Message(len) => match appender.as_mut().map_or(Appended::No, |it| it.append(&vec![7; len])) {
                Appended::No => sender
                    .start_chunk(name, &vec![7; len], None, &self.pool, Wait::Never, call)
                    .map_ok(|started| *appender = Some(started)),
                appended => {
                    _ = (appended == Appended::Watched).then(|| sender.announce(name, call));
                    Poll::Ready(Ok(()))
                }
            },
        });
        match (outcome, item) {
            (Poll::Ready(outcome), _) => {
                outcome.unwrap();
                self.owed.entry(pair).or_default().0.push_back(item);
                writers.retain(|other, _| *other != pair || item != Sent::End);
            }
            (Poll::Pending, Sent::Message(len)) if self.random.bool() => {
                call(self.server.now, |call| sender.withdraw(name, len, call));
            }
            (Poll::Pending, _) => {}
        }
    }

    /// Moves something one step along a client's way. Says whether there was anything.
    fn carry(&mut self, index: usize, step: u8) -> bool {
        let (now, client) = (self.server.now, &mut self.clients[index]);
        match step {
            0 if client.sender.is_due() => {
                let mut frame = FrameBuilder::data(Seq(1));
                let receipts = call(now, |call| client.sender.fill(&mut frame, call)).receipts;
                client.frames.push_back((frame.finish().to_vec(), receipts));
            }
            1 => {
                let frame = client.frames.pop_front();
                for record in frame.iter().flat_map(|(bytes, _)| data_frame(&bytes[HEADER_LEN..]).unwrap().1) {
                    client.routes.on_record(&record.unwrap(), |_| None, &mut self.server).unwrap();
                }
                let notices = self.server.common.remotes.collect(client.id).into_iter().map(Answer::Notice);
                let before = client.answers.len();
                client.answers.extend(notices.chain(frame.map(|(_, receipts)| Answer::Ack(receipts))));
                return client.answers.len() > before;
            }
            2 => match client.answers.pop_front() {
                Some(Answer::Notice(notice)) => call(now, |call| client.sender.on_notice(notice, call)),
                Some(Answer::Ack(receipts)) => call(now, |call| client.sender.confirm(&receipts, call)),
                None => return false,
            },
            _ => return false,
        }
        true
    }

    /// Takes one delivery, and checks that it is the next that its pair owes. Says whether there was one.
    fn take(&mut self, id: TaskId) -> bool {
        let Poll::Ready(Ok((key, origin, Taken::Item(item)))) =
            self.server.with(&id, |task, call| task.take(Wait::Never, call))
        else {
            return false;
        };
        let taken = match item {
            Item::Data(Data::Message(payload), _) => vec![Sent::Message(payload.len())],
            Item::Data(Data::Run { bytes, .. }, _) => {
                let payloads =
                    std::iter::successors(messages::split_first(&bytes), |(_, rest)| messages::split_first(rest));
                payloads.map(|(payload, _)| Sent::Message(payload.len())).collect()
            }
            Item::Marker(_) => vec![Sent::Marker],
            Item::Progress { .. } => unreachable!("none is sent"),
            Item::End(ending) => Vec::from_iter((ending == Ending::Finished).then_some(Sent::End)),
        };
        assert!(!taken.is_empty() && !self.held.contains(&(id, key)), "a loss, or a delivery from a held channel");
        let (owed, channel) = self.owed.get_mut(&(origin.source, id)).unwrap();
        assert_eq!(*channel.get_or_insert(origin.channel), origin.channel, "a pair's channels overlap");
        assert_eq!(owed.drain(..taken.len()).collect::<Vec<_>>(), taken);
        channel.take_if(|_| taken == [Sent::End]);
        self.held.extend((taken == [Sent::Marker]).then_some((id, key)));
        true
    }

    fn release(&mut self) -> bool {
        self.held.pop().inspect(|(id, key)| self.server.with(id, |task, call| task.release(*key, call))).is_some()
    }

    fn tick(&mut self) {
        self.server.now += Duration::from_millis(2);
        self.clients.iter_mut().for_each(|client| call(self.server.now, |call| client.sender.on_timeout(call)));
    }

    fn sweep(&mut self) {
        (0..TASKS).for_each(|id| self.server.with(&TaskId(id), |task, call| task.sweep(true, call)));
    }

    /// All that the channels hold or may be sent, above their guaranteed windows, is accounted for.
    fn audit(&mut self) {
        let mut channels = Vec::new();
        (0..TASKS).for_each(|id| _ = self.server.with(&TaskId(id), |task, call| task.stats(&mut channels, call)));
        let floor = (WINDOW + messages::MAX_PREFIX_LEN) as u64;
        let above: u64 = channels.iter().map(|it| (it.credit + it.queued_bytes).saturating_sub(floor)).sum();
        let [places, reserved, lent] = self.used();
        assert!(above <= lent + reserved && lent <= self.config.budget as u64, "{above} of {lent} and {reserved}");
        assert!(places == channels.len() as u64 && channels.len() <= self.config.max_channels, "{places} places");
    }

    fn used(&self) -> [u64; 3] {
        [Resource::Places, Resource::Reservations, Resource::Loans].map(|it| self.server.common.allocator.used(it))
    }

    fn wander(&mut self) {
        for _ in 0..600 {
            let (client, task) = (self.random.usize(..self.clients.len()), TaskId(self.random.u32(..TASKS)));
            match self.random.u8(..32) {
                0..=11 => self.send(client),
                step @ 12..=26 => _ = self.carry(client, step % 3),
                27 | 28 => _ = self.take(task),
                29 => _ = self.release(),
                30 => self.tick(),
                _ => self.sweep(),
            }
            self.audit();
        }
    }

    /// Finishes every channel, and runs until nothing moves. It has no sweep, which could hide a stall.
    fn drain(&mut self) {
        for Client { sender, writers, .. } in &mut self.clients {
            for (pair, (name, _)) in std::mem::take(writers) {
                call(self.server.now, |call| sender.end(&name, Ending::Finished, call)).unwrap();
                self.owed.entry(pair).or_default().0.push_back(Sent::End);
            }
        }
        loop {
            self.tick();
            let carried = (0..self.clients.len() * 3).filter(|at| self.carry(at / 3, (at % 3) as u8)).count();
            if carried + (0..TASKS).filter(|&id| self.take(TaskId(id))).count() == 0 && !self.release() {
                return;
            }
            self.audit();
        }
    }
}

#[test]
fn any_history_delivers_each_pair_in_order_within_the_bounds_and_gives_everything_back() {
    for seed in 0..std::env::var("TASKWIRE_SEEDS").map_or(60, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let mut world = World::new(seed);
        world.wander();
        world.drain();
        assert!(world.owed.values().all(|(owed, _)| owed.is_empty()), "stalled with {:?}", world.owed);
        assert_eq!(world.used(), [0; 3]);
        for client in &mut world.clients {
            let stats = client.sender.stats(world.server.now);
            assert!(stats.channels.is_empty() && stats.borrowed_bytes == 0 && client.sender.failure().is_none());
        }
    }
}

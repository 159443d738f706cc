//! Seeded histories of the two ends of the channel protocol, joined by lists in place of a session.
//!
//! No thread, lock or clock takes part. Records and notices stay in order, as a session keeps them, and are delayed at
//! random against everything else.

use super::data::{Data, Passed};
use super::recv::{self, Common, Item, Key, Resource, Routes, SessionId, Taken, Task, Tasks};
use super::send::{self, ChannelRef, First, Frames, Receipt, Sender, longest_in_chunk};
use super::session::limits;
use crate::chunk::{Appended, Appender};
use crate::config::{ClientConfig, QueueConfig, ServerConfig};
use crate::id::{ChannelId, TaskId};
use crate::pool::BufferPool;
use crate::wake::{Wait, Wakes};
use crate::wire::{Ending, HEADER_LEN, LinkMessage, Seq, data_frame, messages};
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
    Progress(u64),
    End,
}

/// What a pair has yet to deliver.
#[derive(Default)]
struct Owed {
    in_order: VecDeque<Sent>,
    /// For each urgent marker, how many of `in_order` were sent before it, and the sender's view.
    urgent: VecDeque<(usize, Vec<Sent>)>,
    /// The channel that it is delivering from.
    channel: Option<ChannelId>,
}

impl Owed {
    fn deliver(&mut self, taken: Sent) {
        // Progress may replace earlier ones that lie right in front of it.
        while matches!((self.in_order.front(), taken), (Some(&Sent::Progress(old)), Sent::Progress(new)) if old < new) {
            self.pop();
        }
        assert_eq!(self.pop(), Some(taken));
        self.channel.take_if(|_| taken == Sent::End);
    }

    fn pop(&mut self) -> Option<Sent> {
        for (in_front, _) in &mut self.urgent {
            *in_front = in_front.checked_sub(1).expect("something passed an urgent marker");
        }
        self.in_order.pop_front()
    }

    /// The two views have to show all that was sent before it and has not been taken.
    fn deliver_urgent(&mut self, untaken: Vec<Sent>) {
        let (in_front, unsent) = self.urgent.pop_front().expect("an urgent marker was made up");
        let passed = self.in_order.range(..in_front).filter(|sent| !matches!(sent, Sent::Progress(_)));
        assert_eq!([untaken, unsent].concat(), passed.copied().collect::<Vec<_>>());
    }
}

fn messages_in(data: &Data) -> Vec<Sent> {
    match data {
        Data::Message(payload) => vec![Sent::Message(payload.len())],
        Data::Run { bytes, .. } => {
            let payloads = std::iter::successors(messages::split_first(bytes), |(_, rest)| messages::split_first(rest));
            payloads.map(|(payload, _)| Sent::Message(payload.len())).collect()
        }
    }
}

fn shown_by(view: &[Passed]) -> Vec<Sent> {
    view.iter()
        .flat_map(|part| if let Passed::Data(data) = part { messages_in(data) } else { vec![Sent::Marker] })
        .collect()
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
    owed: BTreeMap<(TaskId, TaskId), Owed>,
    /// The last progress that was sent.
    time: u64,
    held: Vec<(TaskId, Key)>,
    pool: BufferPool,
}

fn call<T>(now: Instant, act: impl FnOnce(&mut send::Call<'_>) -> T) -> T {
    act(&mut send::Call { now, wakes: &mut Wakes::default() })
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
        for id in 0..TASKS {
            let target = random.choice([None, None, Some(1), Some(100)]).unwrap().map(Duration::from_millis);
            let queue = target.into_iter().fold(queue.clone(), QueueConfig::target_delay);
            server.with(&TaskId(id), |task, call| task.register(&queue, call));
        }
        let pool = BufferPool::default();
        let clients = (0..CLIENTS.into()).map(SessionId).map(|id| {
            let own = ClientConfig::new().guaranteed_buffer(WINDOW).max_buffer(4 * WINDOW).queue_timeout(Duration::MAX);
            let own = own.budget(random.choice([WINDOW, 64 * WINDOW]).unwrap());
            let mut sender =
                Sender::new(&own, Duration::from_millis(random.u64(..2)), crate::peer::Facts::default().into());
            call(server.now, |call| sender.learn_limits(Some(limits(&config)), call));
            let routes = server.with_common(|common, wakes| {
                Routes::new((id, crate::peer::Facts::default().into()), &config, pool.clone(), common, wakes)
            });
            Client { id, sender, writers: BTreeMap::new(), frames: VecDeque::new(), answers: VecDeque::new(), routes }
        });
        let clients = clients.collect();
        Self { random, config, server, clients, owed: BTreeMap::new(), time: 0, held: Vec::new(), pool }
    }

    /// Makes one attempt, as a writer would.
    fn send(&mut self, index: usize) {
        let pair = (TaskId(index as u32 * SOURCES + self.random.u32(..SOURCES)), TaskId(self.random.u32(..TASKS)));
        let Client { sender, writers, .. } = &mut self.clients[index];
        if let std::collections::btree_map::Entry::Vacant(entry) = writers.entry(pair) {
            let Poll::Ready(name) = sender.open(pair, true, Wait::Never) else {
                return;
            };
            entry.insert((name.unwrap(), None));
        }
        let (name, appender) = writers.get_mut(&pair).unwrap();
        let owed = self.owed.entry(pair).or_default();
        let item = match self.random.u8(..21) {
            0 | 1 => Sent::End,
            2 => Sent::Marker,
            3..=5 => Sent::Message(self.random.usize(..=LARGEST)),
            6..=15 => Sent::Message(self.random.usize(..1500)),
            16..=18 => {
                self.time += 1;
                Sent::Progress(self.time)
            }
            _ => {
                let payload = vec![0; self.random.choice([0, 5000]).unwrap()];
                if let Poll::Ready(unsent) = call(self.server.now, |call| {
                    sender.channel(name, call, |it, visit| it.push_urgent(&payload, Wait::Never, visit))?
                }) {
                    let unsent: Vec<_> = unsent.unwrap().into_iter().map(Passed::from).collect();
                    owed.urgent.push_back((owed.in_order.len(), shown_by(&unsent)));
                }
                return;
            }
        };
        let attempt = |channel: &mut send::SendChannel, visit: &mut send::Visit<'_>| match item {
            Sent::Progress(time) => {
                channel.push_progress(time, visit);
                Poll::Ready(Ok(()))
            }
            Sent::Message(len) if len > longest_in_chunk(WINDOW) => channel
                .admit_message(len, len, Wait::Never, visit)
                .map_ok(|()| channel.push_message(&Bytes::from(vec![7; len]).into(), visit)),
            Sent::Message(len) => match appender.as_mut().map_or(Appended::No, |it| it.append(&vec![7; len])) {
                Appended::No => channel
                    .start_chunk(First::Payload(&vec![7; len]), &self.pool, Wait::Never, visit)
                    .map_ok(|started| *appender = Some(started)),
                appended => Poll::Ready(Ok(_ = (appended == Appended::Watched).then(|| channel.announce(visit)))),
            },
            _ => channel.push_marker(&[0; 5000], Wait::Never, visit),
        };
        let outcome = call(self.server.now, |call| match item {
            Sent::End => Poll::Ready(sender.end_lease(name, Ending::Finished, call)),
            _ => sender.channel(name, call, attempt)?,
        });
        match (outcome, item) {
            (Poll::Ready(outcome), _) => {
                outcome.unwrap();
                owed.in_order.push_back(item);
                writers.retain(|other, _| *other != pair || item != Sent::End);
            }
            (Poll::Pending, Sent::Message(len)) if self.random.bool() => {
                call(self.server.now, |call| sender.channel(name, call, |it, visit| it.withdraw(len, visit))).unwrap();
            }
            (Poll::Pending, _) => {}
        }
    }

    /// Moves something one step along a client's way. Says whether there was anything.
    fn carry(&mut self, index: usize, step: u8) -> bool {
        let (now, client) = (self.server.now, &mut self.clients[index]);
        match step {
            0 if client.sender.is_due() => {
                let mut frames = Frames::new(Seq(1));
                let receipts = call(now, |call| client.sender.fill(&mut frames, call)).receipts;
                if let Some((earlier, last)) = frames.finish() {
                    client.frames.extend(earlier.into_iter().map(|frame| (frame.finish().to_vec(), Vec::new())));
                    client.frames.push_back((last.finish().to_vec(), receipts));
                }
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
        let Poll::Ready(Ok((key, origin, taken))) = self.server.with(&id, |task, call| task.take(Wait::Never, call))
        else {
            return false;
        };
        let owed = self.owed.get_mut(&(origin.source, id)).unwrap();
        assert_eq!(*owed.channel.get_or_insert(origin.channel), origin.channel, "a pair's channels overlap");
        let taken = match taken {
            Taken::Urgent { passed, .. } => {
                owed.deliver_urgent(shown_by(&passed));
                return true;
            }
            Taken::Item(Item::Data(data, _)) => messages_in(&data),
            Taken::Item(Item::Marker(_)) => vec![Sent::Marker],
            Taken::Item(Item::Progress { time, .. }) => vec![Sent::Progress(time)],
            Taken::Item(Item::End(ending)) => Vec::from_iter((ending == Ending::Finished).then_some(Sent::End)),
        };
        assert!(!taken.is_empty() && !self.held.contains(&(id, key)), "a loss, or a delivery from a held channel");
        taken.iter().for_each(|&taken| owed.deliver(taken));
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
        self.server.with_common(|common, wakes| common.places.sweep(&mut common.remotes, wakes));
        (0..TASKS)
            .for_each(|id| self.server.with(&TaskId(id), |task, call| task.sweep(true, &Default::default(), call)));
    }

    /// All that the channels hold or may be sent, above their guaranteed windows, is accounted for.
    fn audit(&mut self) {
        let mut channels = Vec::new();
        (0..TASKS).for_each(|id| _ = self.server.with(&TaskId(id), |task, call| task.stats(&mut channels, call)));
        let floor = (WINDOW + messages::MAX_PREFIX_LEN) as u64;
        let above: u64 = channels.iter().map(|it| (it.credit + it.queued_bytes).saturating_sub(floor)).sum();
        let [reserved, lent] = self.used();
        assert!(above <= lent + reserved && lent <= self.config.budget as u64, "{above} of {lent} and {reserved}");
        assert!(channels.len() <= self.config.max_channels, "{} channels", channels.len());
    }

    fn used(&self) -> [u64; 2] {
        [Resource::Reservations, Resource::Loans].map(|it| self.server.common.allocator.used(it))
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
                call(self.server.now, |call| sender.end_lease(&name, Ending::Finished, call)).unwrap();
                self.owed.entry(pair).or_default().in_order.push_back(Sent::End);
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
        for Owed { in_order, urgent, .. } in world.owed.values() {
            assert!(in_order.is_empty() && urgent.is_empty(), "stalled with {in_order:?} and {urgent:?}");
        }
        assert_eq!(world.used(), [0; 2]);
        for client in &mut world.clients {
            let stats = client.sender.stats(world.server.now);
            assert!(stats.channels.is_empty() && stats.borrowed_bytes == 0 && client.sender.failure().is_none());
        }
    }
}

//! One session's channels: checks each record, joins fragments, and takes the result to its task.

use super::channel::{Arrival, Key};
use super::items::SHORTEST_SEPARATE_RUN;
use super::notices::SessionId;
use super::places::Use;
use super::remotes::Presence;
use super::server::{Call, Common};
use super::task::{NewChannel, Task};
use crate::alignment::Alignment;
use crate::config::{Admit, ServerConfig};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::peer::Peer;
use crate::pool::{AlignedBuffer, BufferPool};
use crate::proto::data::Data;
use crate::reason::LostReason;
use crate::wake::Wakes;
use crate::wire::{
    ChannelNumber, Ending, LinkMessage, MAX_MARKER_LEN, MIN_FRAGMENTED_LEN, Payment, Placed, Record, STRAY_FRAGMENT,
    WireError, messages, require,
};
use bytes::Bytes;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A server's tasks, however they are kept.
pub(crate) trait Tasks {
    type Task;

    /// Calls `act` on the task of this id, which is made if there is none.
    fn with_id<T>(&mut self, id: TaskId, act: impl FnOnce(&mut Task, &mut Call<'_>) -> T) -> (Self::Task, T);

    fn with<T>(&mut self, task: &Self::Task, act: impl FnOnce(&mut Task, &mut Call<'_>) -> T) -> T;

    fn with_common<T>(&mut self, act: impl FnOnce(&mut Common, &mut Wakes) -> T) -> T;
}

/// `H` is a [`Tasks::Task`].
pub(crate) struct Routes<H> {
    session: SessionId,
    pub peer: Peer,
    pub admit: Option<Admit>,
    max_message_size: usize,
    guaranteed_window: u64,
    /// A refused channel has no place, and is remembered all the same.
    most_routes: usize,
    pool: BufferPool,
    /// `None` for a refused channel, whose records are ignored until the client dismisses it.
    routes: HashMap<ChannelNumber, Option<Route<H>>>,
}

struct Route<H> {
    task: H,
    key: Key,
    assembly: Option<Assembly>,
}

/// A message that is arriving in fragments. It is paid for in full, and is joined here, outside its task's lock.
struct Assembly {
    buffer: AlignedBuffer,
    filled: usize,
    len: usize,
}

const UNKNOWN_CHANNEL: WireError = WireError::Violation("a record names a channel that is not open");

fn marker(payload: &[u8]) -> Result<Bytes, WireError> {
    require(payload.len() <= MAX_MARKER_LEN, "a marker is above the size limit")
        .map(|()| Bytes::copy_from_slice(payload))
}

impl<H> Routes<H> {
    /// Makes the session known to the server, which grants its control credit.
    pub fn new(
        (session, peer): (SessionId, Peer),
        config: &ServerConfig,
        pool: BufferPool,
        common: &mut Common,
        wakes: &mut Wakes,
    ) -> Self {
        common.remotes.add(session, peer.clone());
        common.control.add(session, &mut common.remotes, wakes);
        let (max_message_size, guaranteed_window) = (config.link.max_message_size, config.guaranteed_window as u64);
        let (most_routes, routes) = (config.max_channels, HashMap::new());
        Self { session, peer, admit: None, max_message_size, guaranteed_window, most_routes, pool, routes }
    }

    /// `share` may turn a part of the record into `Bytes` without a copy. After an error the session has to end.
    pub fn on_record(
        &mut self,
        record: &Record<'_>,
        share: impl FnOnce(&[u8]) -> Option<Bytes>,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        match *record {
            Record::Ask(task, ask) => tasks.with_common(|common, wakes| {
                common.places.ask((task, self.session), ask, &mut common.remotes, wakes)?;
                if common.places.has_waiting() {
                    common.request_sweep(wakes);
                }
                Ok(())
            }),
            Record::Open { channel, source, target, tenure, credit } => {
                require(!self.routes.contains_key(&channel), "a channel was opened twice")?;
                require(self.routes.len() < self.most_routes, "a session opened more channels than allowed")?;
                require(credit <= self.guaranteed_window, "a channel was opened with too much credit")?;
                let new =
                    NewChannel { session: self.session, peer: &self.peer, number: channel, source, tenure, credit };
                let route = self.open(new, target, tasks)?;
                self.routes.insert(channel, route);
                Ok(())
            }
            Record::Tenure { channel, tenure } => {
                if let Some(Route { task, key, .. }) = self.routes.get(&channel).ok_or(UNKNOWN_CHANNEL)? {
                    tasks.with(task, |task, call| task.has(*key).then(|| task.set_tenure(*key, tenure, call)));
                }
                Ok(())
            }
            Record::Segment { channel, run } => {
                let (extent, uniform) = messages::survey(run);
                require(extent.len == run.len() && extent.count > 0, "a segment is not a run of whole messages")?;
                require(messages::are_within(run, self.max_message_size), "a message's length is out of range")?;
                self.on_run(channel, run, (extent.count, uniform), share, tasks)
            }
            Record::Begin { channel, len, payment } => {
                let is_legal = (MIN_FRAGMENTED_LEN..=self.max_message_size).contains(&len);
                require(is_legal, "a message's length is out of range")?;
                self.arrive(channel, Arrival::Begin { len, payment }, tasks)?;
                if let Some(Some(route)) = self.routes.get_mut(&channel) {
                    // Credit covers no more padding than this. A shorter message is aligned when it is taken.
                    let alignment = Some(tasks.with(&route.task, |task, _| task.alignment()));
                    let alignment = alignment.filter(|it| it.most_padding() <= len / 4).unwrap_or(Alignment::NONE);
                    route.assembly = Some(Assembly { buffer: self.pool.take_aligned(len, alignment), filled: 0, len });
                }
                Ok(())
            }
            Record::Fragment { channel, bytes } => {
                let placed = Placed { channel, len: bytes.len() };
                self.place(placed).into_iter().for_each(|place| place.copy_from_slice(bytes));
                self.on_placed(placed, tasks)
            }
            Record::Marker { channel, payload } => self.arrive(channel, Arrival::Marker(marker(payload)?), tasks),
            Record::Urgent { channel, payload } => self.arrive(channel, Arrival::Urgent(marker(payload)?), tasks),
            Record::Progress { channel, time } => self.arrive(channel, Arrival::Progress(time), tasks),
            Record::Blocked { channel, ticket, len, backlog } => {
                require(len <= self.max_message_size, "a message's length is out of range")?;
                self.arrive(channel, Arrival::Blocked { ticket, len, backlog }, tasks)
            }
            Record::Forfeit { channel, credit } => self.arrive(channel, Arrival::Forfeit(credit), tasks),
            Record::End { channel, ref ending } => self.end(channel, ending.clone(), tasks),
            Record::Dismiss { channel } => {
                let route = self.routes.get(&channel).ok_or(UNKNOWN_CHANNEL)?;
                let is_refused =
                    route.as_ref().is_none_or(|route| !tasks.with(&route.task, |task, _| task.has(route.key)));
                require(is_refused, "a channel was dismissed that is not refused")?;
                self.forget(channel, tasks);
                Ok(())
            }
            Record::Control { source, target, payload } => {
                require(payload.len() <= TaskMessage::MAX_CONTROL_SIZE, "a control message is above the size limit")?;
                let message = TaskMessage::control_from(&self.peer, source, target, Bytes::copy_from_slice(payload));
                let arrival = (message, self.admits(source, target));
                tasks.with_common(|it, wakes| it.control.arrive(self.session, arrival, &mut it.remotes, wakes))
            }
        }
    }

    /// Takes a run that is known to consist of `count` whole messages.
    pub fn on_run(
        &mut self,
        channel: ChannelNumber,
        run: &[u8],
        (count, uniform): (usize, messages::Uniform),
        share: impl FnOnce(&[u8]) -> Option<Bytes>,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        let arrival = if run.len() < SHORTEST_SEPARATE_RUN {
            Arrival::ShortRun { run, count }
        } else {
            Arrival::Run(Data::uniform_run(share(run).unwrap_or_else(|| self.pool.copy(run)), count, uniform))
        };
        self.arrive(channel, arrival, tasks)
    }

    /// Takes a whole message that is already in this process's memory.
    pub fn on_message(
        &mut self,
        channel: ChannelNumber,
        payload: &Bytes,
        payment: Payment,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        if payload.len() < MIN_FRAGMENTED_LEN {
            // An entry of its own would take more memory than it pays for.
            let mut run = vec![0; messages::encoded_len(payload.len())];
            messages::put_prefix(&mut run, payload.len()).copy_from_slice(payload);
            return self.arrive(channel, Arrival::ShortRun { run: &run, count: 1 }, tasks);
        }
        self.arrive(channel, Arrival::Begin { len: payload.len(), payment }, tasks)?;
        self.arrive(channel, Arrival::Complete(payload.clone()), tasks)
    }

    fn open(
        &self,
        new: NewChannel<'_>,
        target: TaskId,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<Option<Route<H>>, WireError> {
        let (key, is_admitted) = ((target, self.session), self.admits(new.source, target));
        tasks.with_common(|Common { places, remotes, .. }, wakes| {
            places.spend(key, remotes)?;
            if !is_admitted {
                places.free(key, Use::Backlog, 1, remotes, wakes);
                let refusal = LinkMessage::Refuse { channel: new.number, accepted: 0, reason: LostReason::NotAdmitted };
                remotes.post(self.session, refusal, wakes);
            }
            Ok(())
        })?;
        let added = is_admitted.then(|| tasks.with_id(target, |task, call| task.add(new, call)));
        Ok(added.map(|(task, key)| Route { task, key, assembly: None }))
    }

    fn admits(&self, source: TaskId, target: TaskId) -> bool {
        let ask = |admit: &Admit| catch_unwind(AssertUnwindSafe(|| admit(&self.peer, source, target)));
        self.admit.as_ref().is_none_or(|admit| ask(admit).unwrap_or(false))
    }

    fn arrive(
        &mut self,
        channel: ChannelNumber,
        arrival: Arrival<'_>,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        let entry = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)?;
        let Some(Route { task, key, .. }) = entry else { return Ok(()) };
        tasks.with(task, |task, call| task.has(*key).then(|| task.arrive(*key, arrival, call))).unwrap_or_else(|| {
            *entry = None;
            Ok(())
        })
    }

    /// Where the channel's next fragment goes, if it has room for one of this length.
    pub fn place(&mut self, Placed { channel, len }: Placed) -> Option<&mut [u8]> {
        let assembly = self.routes.get_mut(&channel)?.as_mut()?.assembly.as_mut()?;
        assembly.buffer.payload()[assembly.filled..].get_mut(..len)
    }

    /// Takes a fragment that has been written to its [`place`](Self::place).
    pub fn on_placed(
        &mut self,
        Placed { channel, len }: Placed,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        let entry = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)?;
        let Some(route) = entry else { return Ok(()) };
        route.assembly.as_mut().filter(|it| len <= it.len - it.filled).ok_or(STRAY_FRAGMENT)?.filled += len;
        if let Some(complete) = route.assembly.take_if(|assembly| assembly.filled == assembly.len) {
            return self.arrive(channel, Arrival::Complete(complete.buffer.freeze()), tasks);
        }
        // A refused channel has given its room back, so its buffer has to go too.
        if tasks.with(&route.task, |task, _| task.has(route.key).then(|| task.note_fragment(route.key))).is_none() {
            *entry = None;
        }
        Ok(())
    }

    fn end(
        &mut self,
        channel: ChannelNumber,
        ending: Ending,
        tasks: &mut impl Tasks<Task = H>,
    ) -> Result<(), WireError> {
        let entry = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)?;
        let is_midway = entry.as_ref().is_some_and(|route| route.assembly.is_some());
        require(!is_midway || ending != Ending::Finished, "a channel finished in the middle of a message")?;
        let Some(Route { task, key, .. }) = entry.take() else { return Ok(()) };
        // A refusal has to stand until the client dismisses it, or a resumed client might never hear of it.
        if tasks.with(&task, |task, call| task.has(key).then(|| task.end(key, ending, call))).is_some() {
            self.forget(channel, tasks);
        }
        Ok(())
    }

    fn forget(&mut self, channel: ChannelNumber, tasks: &mut impl Tasks<Task = H>) {
        self.routes.remove(&channel);
        tasks.with_common(|common, _| {
            common.remotes.get(self.session).into_iter().for_each(|remote| remote.notices.forget(channel));
        });
    }

    /// The session is over. Its open channels are lost, after what they have already brought.
    pub fn close(&mut self, reason: &LostReason, tasks: &mut impl Tasks<Task = H>) {
        tasks.with_common(|common, wakes| common.places.forget(self.session, &mut common.remotes, wakes));
        let mut channels: Vec<_> = self.routes.keys().copied().collect();
        channels.sort_unstable();
        for channel in channels {
            let ended = self.end(channel, Ending::Lost(reason.clone()), tasks);
            debug_assert_eq!(ended, Ok(()));
        }
        self.routes = HashMap::new();
        // Refusals stay among the notices, to go out with the last acknowledgement.
        let paused: Vec<_> = tasks.with_common(|common, _| {
            common.control.remove(self.session);
            common.remotes.get(self.session).into_iter().for_each(|remote| remote.set_presence(Presence::Ended));
            common.remotes.get(self.session).into_iter().flat_map(|remote| remote.notices.paused_tasks()).collect()
        });
        paused.into_iter().for_each(|id| _ = tasks.with_id(id, |task, _| task.forget_session(self.session)));
    }
}

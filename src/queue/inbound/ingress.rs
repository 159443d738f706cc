//! One session, as the queues see it: checks each record and takes it to its task.

use super::items::{Data, SHORTEST_SEPARATE_RUN};
use super::remote::{Remote, RemoteId};
use super::task::{Arrival, Stage};
use super::{Inbox, Key, TaskInbox};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::pool::Buffer;
use crate::queue::Wakes;
use crate::reason::LostReason;
use crate::stats::SessionLabel;
use crate::wire::{
    ChannelNumber, Ending, Frame, LinkMessage, MAX_MARKER_LEN, MIN_FRAGMENTED_LEN, Payment, Record, WireError,
    messages, require,
};
use bytes::Bytes;
use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

pub(crate) struct Ingress {
    inbox: Arc<Inbox>,
    remote: Arc<Remote>,
    /// `None` for a refused channel, whose records are ignored until the client dismisses it.
    routes: HashMap<ChannelNumber, Option<Route>>,
}

struct Route {
    task: Arc<TaskInbox>,
    key: Key,
    assembly: Option<Assembly>,
}

/// A message that is arriving in fragments. It is paid for in full.
struct Assembly {
    buffer: Buffer,
    filled: usize,
    len: usize,
    payment: Payment,
}

const UNKNOWN_CHANNEL: WireError = WireError::Violation("a record names a channel that is not open");

impl Ingress {
    /// `serial` is higher than that of any earlier session of the server.
    pub fn new(inbox: Arc<Inbox>, serial: u64, wakes: &mut Wakes) -> Self {
        let remote = Arc::new(Remote::new(RemoteId(serial)));
        inbox.control.add(remote.clone(), wakes);
        Self { inbox, remote, routes: HashMap::new() }
    }

    /// From now on `connection` is woken for notices, and all that still stand are due again.
    pub fn attach(&self, connection: Waker, wakes: &mut Wakes) {
        self.remote.attach(connection, wakes);
    }

    pub fn set_label(&self, label: SessionLabel) {
        self.remote.set_label(label);
    }

    pub fn collect_notices(&self) -> Vec<LinkMessage> {
        self.remote.collect()
    }

    pub fn on_record(&mut self, record: Record<'_>, frame: &Frame<'_>, wakes: &mut Wakes) -> Result<(), WireError> {
        let max_message_size = self.inbox.config().link.max_message_size;
        match record {
            Record::Open { channel, source, target } => self.open(channel, source, target, wakes),
            Record::Segment { channel, run } => {
                let (extent, uniform) = messages::survey(run);
                require(extent.len == run.len() && extent.count > 0, "a segment is not a run of whole messages")?;
                let count = extent.count;
                let arrival = if run.len() < SHORTEST_SEPARATE_RUN {
                    Arrival::ShortRun { run, count }
                } else {
                    let bytes = frame.share(run).unwrap_or_else(|| self.inbox.pool().copy(run));
                    Arrival::Run(Data::Run { bytes, count, uniform })
                };
                self.arrive(channel, arrival, wakes)
            }
            Record::Begin { channel, len, payment } => {
                require((MIN_FRAGMENTED_LEN..=max_message_size).contains(&len), "a message's length is out of range")?;
                self.arrive(channel, Arrival::Begin { len, payment }, wakes)?;
                if let Some(Some(route)) = self.routes.get_mut(&channel) {
                    route.assembly = Some(Assembly { buffer: self.inbox.pool().take(len), filled: 0, len, payment });
                }
                Ok(())
            }
            Record::Fragment { channel, bytes } => self.assemble(channel, bytes, wakes),
            Record::Marker { channel, payload } => {
                require(payload.len() <= MAX_MARKER_LEN, "a marker is above the size limit")?;
                self.arrive(channel, Arrival::Marker(Bytes::copy_from_slice(payload)), wakes)
            }
            Record::Blocked { channel, ticket, len, backlog } => {
                require(len <= max_message_size, "a message's length is out of range")?;
                self.arrive(channel, Arrival::Blocked { ticket, len, backlog }, wakes)
            }
            Record::Forfeit { channel, credit } => self.arrive(channel, Arrival::Forfeit(credit), wakes),
            Record::End { channel, ending } => self.end(channel, ending, wakes),
            Record::Dismiss { channel } => {
                let route = self.routes.get(&channel).ok_or(UNKNOWN_CHANNEL)?;
                let is_refused = route.as_ref().is_none_or(|route| route.task.state.lock().stage == Stage::Dropped);
                require(is_refused, "a channel was dismissed that is not refused")?;
                self.forget(channel);
                Ok(())
            }
            Record::Control { source, target, payload } => {
                require(payload.len() <= TaskMessage::MAX_CONTROL_SIZE, "a control message is above the size limit")?;
                let message = TaskMessage::control(source, target, Bytes::copy_from_slice(payload));
                self.inbox.control.arrive(self.remote.id, message, wakes)
            }
        }
    }

    fn open(
        &mut self,
        channel: ChannelNumber,
        source: TaskId,
        target: TaskId,
        wakes: &mut Wakes,
    ) -> Result<(), WireError> {
        require(!self.routes.contains_key(&channel), "a channel was opened twice")?;
        require(self.routes.len() < self.inbox.config().max_channels, "a session opened more channels than allowed")?;
        let opened = self.inbox.open(&self.remote, channel, (source, target), wakes);
        let known = &self.inbox.commons.known_channels;
        let ceiling = if opened.is_some() { u64::MAX } else { known.total() };
        require(known.borrow(1, ceiling), "too many refused channels have not been dismissed")?;
        if opened.is_none() {
            self.remote.post(LinkMessage::Refuse { channel, accepted: 0, reason: LostReason::ChannelLimit }, wakes);
        }
        self.routes.insert(channel, opened.map(|(task, key)| Route { task, key, assembly: None }));
        Ok(())
    }

    fn arrive(&mut self, channel: ChannelNumber, arrival: Arrival<'_>, wakes: &mut Wakes) -> Result<(), WireError> {
        let entry = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)?;
        let Some(route) = entry else { return Ok(()) };
        require(route.assembly.is_none(), "a message in fragments was interrupted")?;
        let mut task = route.task.state.lock();
        if task.stage != Stage::Dropped {
            return task.arrive(route.key, arrival, wakes);
        }
        drop(task);
        *entry = None;
        Ok(())
    }

    fn assemble(&mut self, channel: ChannelNumber, bytes: &[u8], wakes: &mut Wakes) -> Result<(), WireError> {
        let Some(route) = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)? else { return Ok(()) };
        let assembly = route.assembly.as_mut().filter(|assembly| bytes.len() <= assembly.len - assembly.filled);
        let assembly = assembly.ok_or(WireError::Violation("a fragment belongs to no message"))?;
        assembly.buffer[assembly.filled..][..bytes.len()].copy_from_slice(bytes);
        assembly.filled += bytes.len();
        match route.assembly.take_if(|assembly| assembly.filled == assembly.len) {
            None => {
                route.task.state.lock().note_progress(route.key);
                Ok(())
            }
            Some(Assembly { buffer, len, payment, .. }) => {
                self.arrive(channel, Arrival::Complete { payload: buffer.freeze(len), payment }, wakes)
            }
        }
    }

    fn end(&mut self, channel: ChannelNumber, ending: Ending, wakes: &mut Wakes) -> Result<(), WireError> {
        let entry = self.routes.get_mut(&channel).ok_or(UNKNOWN_CHANNEL)?;
        let is_midway = entry.as_ref().is_some_and(|route| route.assembly.is_some());
        require(!is_midway || ending != Ending::Finished, "a channel finished in the middle of a message")?;
        let Some(Route { task: inbox, key, .. }) = entry.take() else { return Ok(()) };
        let mut task = inbox.state.lock();
        let stage = task.stage;
        // A refusal has to stand until the client dismisses it, or a resumed client might never hear of it.
        if stage != Stage::Dropped {
            task.end(key, ending, wakes);
            drop(task);
            self.forget(channel);
        }
        if stage == Stage::Awaited {
            self.inbox.prune(inbox.id());
        }
        Ok(())
    }

    fn forget(&mut self, channel: ChannelNumber) {
        self.routes.remove(&channel);
        self.remote.forget(channel);
        self.inbox.commons.known_channels.repay(1);
    }

    /// The session is over. Its open channels are lost, after what they have already brought.
    pub fn close(&mut self, reason: &LostReason, wakes: &mut Wakes) {
        let mut channels: Vec<_> = self.routes.keys().copied().collect();
        channels.sort_unstable();
        for channel in channels {
            let ended = self.end(channel, Ending::Lost(reason.clone()), wakes);
            debug_assert_eq!(ended, Ok(()));
        }
        // Refusals stay among the notices, to go out with the last acknowledgement.
        self.inbox.commons.known_channels.repay(std::mem::take(&mut self.routes).len() as u64);
        self.inbox.control.remove(self.remote.id);
        for inbox in self.remote.paused_tasks().into_iter().filter_map(|task| self.inbox.task(task)) {
            inbox.state.lock().forget_remote(self.remote.id);
        }
    }
}

/// The session's channels keep its remote alive for as long as their consumers stall.
impl Drop for Ingress {
    fn drop(&mut self) {
        self.remote.clear();
    }
}

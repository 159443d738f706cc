//! A client's connections: dialling, listening for pauses, hanging up and giving up.

use super::wire::task_id;
use super::wire::{Decoder, FLOW_LEN, Flow, Item, Kind};
use crate::clock::Absence;
use crate::config::ClientConfig;
use crate::id::TaskId;
use crate::proto::session::{Backoff, Want, invalid_data};
use crate::reason::LostReason;
use crate::wire::read_some;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Instant;

/// What a server has said.
pub(super) enum Heard {
    Flow { task: TaskId, paused: bool },
    Unknown,
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Break {
    /// The server hung up in answer to the client, so it has read everything.
    Orderly,
    Abrupt,
}

pub(super) struct Link {
    config: ClientConfig,
    state: State,
    backoff: Backoff,
    has_connected: bool,
    /// Whether a refused dial has shown the server to be dead.
    is_gone: bool,
    /// Since when nothing has got through.
    broken_since: Option<Instant>,
    last_failure: Arc<str>,
    decoder: Decoder,
    /// The start of the payload that is arriving.
    flow: [u8; FLOW_LEN],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Resting {
        until: Instant,
    },
    Dialling,
    Open,
    /// Everything is written. Closing the socket now would let the server's next pause reset the unread rest away.
    Leaving {
        since: Instant,
        until: Instant,
    },
    Over,
}

impl Link {
    pub fn new(config: ClientConfig, seed: u64, now: Instant) -> Self {
        Self {
            state: State::Dialling,
            backoff: Backoff::new(config.first_redial, config.longest_redial, seed),
            has_connected: false,
            is_gone: false,
            broken_since: Some(now),
            last_failure: "no answer".into(),
            decoder: Decoder::new(0),
            flow: [0; FLOW_LEN],
            config,
        }
    }

    pub fn config(&self) -> &ClientConfig {
        &self.config
    }

    pub fn want(&self) -> Want {
        match self.state {
            State::Resting { .. } => Want::NoConnection,
            State::Dialling => Want::Dial,
            State::Open => Want::Traffic,
            State::Leaving { .. } => Want::HalfClose,
            State::Over => Want::Exit,
        }
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn connected(&mut self, now: Instant) {
        (self.state, self.has_connected) = (State::Open, true);
        self.backoff.connected(now);
        self.decoder = Decoder::new(self.config.link.max_message_size);
    }

    /// Nothing is left over from an earlier connection. A connection alone is no progress, or a message that the
    /// server always hangs up on would be repeated for ever.
    pub fn caught_up(&mut self) {
        self.broken_since = None;
    }

    /// The connection ended, or the dial failed, for which it returns `None`.
    pub fn disconnected(&mut self, cause: &io::Error, now: Instant) -> Option<Break> {
        let outcome = match self.state {
            State::Leaving { .. } => {
                self.state = State::Over;
                return Some(if cause.kind() == io::ErrorKind::UnexpectedEof { Break::Orderly } else { Break::Abrupt });
            }
            State::Open => Some(Break::Abrupt),
            State::Resting { .. } | State::Dialling => None,
            State::Over => return None,
        };
        self.is_gone |= self.config.trusts_refusals
            && self.has_connected
            && self.state == State::Dialling
            && cause.kind() == io::ErrorKind::ConnectionRefused;
        self.last_failure = cause.to_string().into();
        self.broken_since.get_or_insert(now);
        self.state = State::Resting { until: now + self.backoff.next_pause(now) };
        outcome
    }

    /// Everything is written. A server that has paused a task is known to be behind, and gets longer to hang up.
    pub fn leave(&mut self, server_is_behind: bool, now: Instant) {
        let link = &self.config.link;
        let time = if server_is_behind { link.session_timeout } else { link.silence_timeout };
        self.state = if self.is_open() { State::Leaving { since: now, until: now + time } } else { State::Over };
    }

    pub fn abort(&mut self) {
        self.state = State::Over;
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.broken_since.iter_mut().for_each(|since| absence.shift(since));
        if let State::Leaving { since, until } = &mut self.state {
            absence.extend(until, *until - *since);
            absence.shift(since);
        }
    }

    pub fn deadline(&self, has_everything: bool) -> Option<Instant> {
        let own = match self.state {
            State::Resting { until } => Some(until),
            State::Leaving { until, .. } if has_everything => Some(until),
            _ => None,
        };
        own.into_iter().chain(self.give_up_at()).min()
    }

    /// Fails once the server has been out of reach for too long.
    /// A server that does not hang up is left only when `has_everything`, since a closed socket can be reset.
    pub fn on_timeout(&mut self, has_everything: bool, now: Instant) -> Result<(), LostReason> {
        match self.state {
            _ if self.is_gone => return Err(LostReason::ServerGone),
            _ if self.give_up_at().is_some_and(|deadline| now >= deadline) => {
                return Err(LostReason::Unreachable(self.last_failure.clone()));
            }
            State::Resting { until } if now >= until => self.state = State::Dialling,
            State::Leaving { until, .. } if now >= until && has_everything => self.state = State::Over,
            _ => {}
        }
        Ok(())
    }

    /// An open connection has no deadline: without heartbeats, a slow server cannot be told from a dead one.
    fn give_up_at(&self) -> Option<Instant> {
        let since = self.broken_since.filter(|_| matches!(self.state, State::Resting { .. } | State::Dialling))?;
        Some(since + if self.has_connected { self.config.link.session_timeout } else { self.config.connect_timeout })
    }

    /// Reads once. After an error other than `WouldBlock`, drop the connection and call `disconnected`.
    pub fn read(
        &mut self,
        input: &mut dyn Read,
        scratch: &mut [u8],
        mut on_heard: impl FnMut(Heard),
    ) -> io::Result<usize> {
        let read = read_some(input, scratch)?;
        let mut bytes = &scratch[..read];
        while let Some(item) = self.decoder.next(&mut bytes).map_err(invalid_data)? {
            let Item::Part(part) = item else { continue };
            self.flow.iter_mut().skip(part.offset).zip(part.bytes).for_each(|(to, from)| *to = *from);
            if part.is_last() {
                let flow = Flow::decode(self.flow);
                let task = task_id(flow.task).filter(|_| part.header.kind == Kind::Flow && part.header.len >= FLOW_LEN);
                // The pause that the last writes cause comes only after them.
                if let State::Leaving { since, until } = &mut self.state
                    && task.is_some()
                    && flow.paused
                {
                    *until = (*until).max(*since + self.config.link.session_timeout);
                }
                on_heard(task.map_or(Heard::Unknown, |task| Heard::Flow { task, paused: flow.paused }));
            }
        }
        Ok(read)
    }
}

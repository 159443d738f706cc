//! Whom a failed job names.
//!
//! A process that loses a peer leaves too, and the others may notice that first. So before it goes it tells them, in
//! a control message, whom it has lost.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};
use taskwire::{ControlQueue, Error, LostReason, TaskId, TaskMessage};

/// The source of last words. Their target is the process that is blamed, and their payload is the reason.
const LAST_WORDS: TaskId = TaskId(u32::MAX);
/// In characters.
const LONGEST_REASON: usize = 1024;

/// The process that a failure began with, which may be this one.
#[derive(Clone)]
pub(crate) struct Fault {
    pub process: usize,
    pub cause: Error,
}

pub(crate) struct Blame {
    pub own: usize,
    /// By process.
    pub names: Vec<String>,
    control: ControlQueue,
    /// Last words, by the process that said them.
    heard: Mutex<BTreeMap<usize, TaskMessage>>,
    first: OnceLock<Fault>,
}

impl Blame {
    pub fn new(own: usize, names: Vec<String>, control: ControlQueue) -> Self {
        Self { own, names, control, heard: Mutex::default(), first: OnceLock::new() }
    }

    pub fn process_named(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|other| other == name)
    }

    /// Says what is behind a failure of the link with `process`. The first answer stands, as all else follows from it.
    pub fn trace(&self, process: usize, cause: Error) -> Fault {
        self.first.get_or_init(|| self.hearsay(process).unwrap_or(Fault { process, cause })).clone()
    }

    /// What to tell the peers. Unless one of them has been blamed by now, the fault is this process's own.
    pub fn last_words(&self) -> TaskMessage {
        let Fault { process, cause } = self.first.get_or_init(|| Fault { process: self.own, cause: Error::Closed });
        let reason: String = cause.to_string().chars().take(LONGEST_REASON).collect();
        TaskMessage::control(LAST_WORDS, TaskId(*process as u32), reason)
    }

    pub fn last_words_of(&self, process: usize) -> Option<TaskMessage> {
        let mut heard = self.heard.lock().unwrap_or_else(PoisonError::into_inner);
        while let Ok(message) = self.control.try_recv() {
            let sender = message.peer().and_then(|peer| self.process_named(peer.name()));
            if let Some(sender) = sender.filter(|_| message.source() == LAST_WORDS) {
                heard.insert(sender, message);
            }
        }
        heard.get(&process).cloned()
    }

    /// The third process that `witness` has blamed, if any.
    fn hearsay(&self, witness: usize) -> Option<Fault> {
        let words = self.last_words_of(witness)?;
        let process = words.target().0 as usize;
        if process == witness || process == self.own || process >= self.names.len() {
            return None;
        }
        let reason = String::from_utf8_lossy(words.payload());
        let reason: String = reason.chars().filter(|it| !it.is_control()).take(LONGEST_REASON).collect();
        Some(Fault {
            process,
            cause: Error::Lost(LostReason::Other(format!("{reason}, says process {witness}").into())),
        })
    }
}

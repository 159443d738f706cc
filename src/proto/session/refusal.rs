//! Why a handshake is refused, and which refusals another dial may not meet.

use crate::config::ClientConfig;
use crate::reason::LostReason;
use crate::wire::{LinkMessage, Mismatch};

/// How sure a client can be that whoever answers its dial stands where its server should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Certainty {
    /// It was given this one address.
    #[default]
    Fixed,
    /// The session was at this address and the name's others have been tried, or the name has moved away from it.
    LastResort,
    /// Another address, or the next look-up, may be right.
    MayBeStale,
}

pub(crate) enum Refusal {
    Mismatch(Mismatch),
    Other(LostReason),
}

pub(crate) fn wrong_epoch(client: u64, server: u64) -> LostReason {
    LostReason::WrongPeer(format!("the client is of epoch {client}, the server of epoch {server}").into())
}

impl Refusal {
    /// What users are told, if the hello had this job, epoch and worker.
    pub fn reason(&self, job: &str, epoch: u64, worker: &str) -> LostReason {
        LostReason::WrongPeer(match self {
            Self::Other(reason) => return reason.clone(),
            Self::Mismatch(Mismatch::Epoch(server)) => return wrong_epoch(epoch, *server),
            Self::Mismatch(Mismatch::Job(server)) => {
                format!("the client is of job {job:?}, the server of job {server:?}").into()
            }
            Self::Mismatch(Mismatch::Worker(server)) => {
                format!("the client expects worker {worker:?}, the server is worker {server:?}").into()
            }
            Self::Mismatch(Mismatch::Identity) => "the session was opened with another TLS identity".into(),
        })
    }

    pub fn into_message(self) -> LinkMessage {
        match self {
            Self::Mismatch(mismatch) => LinkMessage::Mismatch(mismatch),
            Self::Other(reason) => LinkMessage::Goodbye(Some(reason)),
        }
    }

    pub(super) fn is_final(&self, certainty: Certainty, has_session: bool, config: &ClientConfig) -> bool {
        let is_fixed = certainty == Certainty::Fixed;
        match self {
            // The job has moved on, wherever its workers are.
            Self::Mismatch(Mismatch::Epoch(epoch)) if *epoch > config.link.epoch => true,
            Self::Mismatch(Mismatch::Epoch(_)) if config.waits_for_epoch && !has_session => false,
            // Only the session's own server can tell that.
            Self::Mismatch(Mismatch::Identity) => true,
            Self::Mismatch(_) => is_fixed,
            // Once there is a session, its own server speaks this version, and somebody else has answered.
            Self::Other(LostReason::Incompatible(_)) => is_fixed || !has_session,
            Self::Other(LostReason::ServerRestarted) => certainty != Certainty::MayBeStale,
            // The two sides have accepted each other before, so one of them may be in the middle of a rotation.
            Self::Other(LostReason::Tls(_)) => is_fixed && !has_session,
            // The rest come from a server that has found the job, the epoch and the worker to be its own.
            Self::Other(_) => true,
        }
    }
}

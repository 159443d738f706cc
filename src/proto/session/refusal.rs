//! Which refusals of a handshake end a client, and which another dial may not meet.

use crate::config::ClientConfig;
use crate::reason::LostReason;

/// Clients read the server's epoch from this sentence, which the first release sends too. It must never change.
const EPOCHS: [&str; 2] = ["the client is of epoch ", ", the server of epoch "];
const OTHER_IDENTITY: &str = "the session was opened with another TLS identity";

/// How sure a client can be that whoever answers its dial stands where its server should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Certainty {
    /// It was given this one address.
    #[default]
    Fixed,
    /// The session was at this address, and the name's other addresses have been tried.
    OwnAddress,
    /// Another address, or the next look-up, may be right.
    MayBeStale,
}

pub(crate) fn wrong_epoch(client: u64, server: u64) -> LostReason {
    LostReason::WrongPeer(format!("{}{client}{}{server}", EPOCHS[0], EPOCHS[1]).into())
}

pub(crate) fn wrong_identity() -> LostReason {
    LostReason::WrongPeer(OTHER_IDENTITY.into())
}

fn server_epoch(text: &str) -> Option<u64> {
    text.strip_prefix(EPOCHS[0])?.split_once(EPOCHS[1])?.1.parse().ok()
}

pub(super) fn is_final(reason: &LostReason, certainty: Certainty, has_session: bool, config: &ClientConfig) -> bool {
    let is_fixed = certainty == Certainty::Fixed;
    match reason {
        LostReason::WrongPeer(text) => match server_epoch(text) {
            // The job has moved on, wherever its workers are.
            Some(epoch) if epoch > config.link.epoch => true,
            Some(_) if config.waits_for_epoch && !has_session => false,
            // Only the session's own server can tell that.
            _ => is_fixed || **text == *OTHER_IDENTITY,
        },
        LostReason::Incompatible(_) => is_fixed,
        LostReason::ServerRestarted => certainty != Certainty::MayBeStale,
        // The two sides have accepted each other before, so one of them may be in the middle of a rotation.
        LostReason::Tls(_) => is_fixed && !has_session,
        // The rest come from a server that has found the job, the epoch and the worker to be its own.
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_epoch_is_read_from_the_sentence_of_the_first_release_and_from_no_other() {
        let sentence = "the client is of epoch 8, the server of epoch 7";
        assert_eq!((wrong_epoch(8, 7), server_epoch(sentence)), (LostReason::WrongPeer(sentence.into()), Some(7)));
        assert_eq!(server_epoch(&format!("the client is of job {sentence:?}, the server of job {sentence:?}")), None);
    }
}

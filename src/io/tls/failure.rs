//! Why TLS failed, and whether another dial can do better.

use crate::reason::LostReason;
use rustls::AlertDescription::{BadRecordMac, CloseNotify, DecodeError, RecordOverflow};
use rustls::Error::{AlertReceived, DecryptError, General, InvalidMessage, PeerSentOversizedRecord};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Parts of a handshake are not protected, so damage to one can look like a refusal. It does not do so this often.
const REFUSALS_IN_A_ROW: u32 = 3;

pub(super) enum Failure {
    /// The peer began with taskwire's own magic.
    PlainPeer,
    Handshake(rustls::Error),
    /// After this side's handshake. In TLS 1.3 that is where a client hears that its certificate is refused.
    Traffic(rustls::Error),
}

impl Failure {
    /// Whether a record arrived damaged. Before there are keys, a damaged one cannot be told from a stranger's bytes.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Handshake(DecryptError) => true,
            Self::Traffic(error) => !matches!(error, AlertReceived(_) | General(_)),
            _ => false,
        }
    }

    /// Whether one side may have understood the other, and said no.
    pub fn may_be_refusal(&self) -> bool {
        let (Self::Handshake(error) | Self::Traffic(error)) = self else { return matches!(self, Self::PlainPeer) };
        let is_garbled = matches!(error, InvalidMessage(_) | PeerSentOversizedRecord)
            || matches!(error, AlertReceived(BadRecordMac | DecodeError | RecordOverflow | CloseNotify));
        !is_garbled && !self.is_damage()
    }

    pub fn reason(&self, on_server: bool) -> LostReason {
        match self {
            Self::PlainPeer if on_server => LostReason::Incompatible("the server uses TLS, the client does not".into()),
            Self::PlainPeer => LostReason::Incompatible("the client uses TLS, the server does not".into()),
            Self::Handshake(error) | Self::Traffic(error) => LostReason::Tls(error.to_string().into()),
        }
    }
}

/// Runs a call that may reach the user's verifiers, resolvers and stores. A panic there costs one connection.
pub(super) fn guarded<T>(call: impl FnOnce() -> Result<T, rustls::Error>) -> Result<T, rustls::Error> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(General("the TLS configuration panicked".into())))
}

/// Counts the connections in a row that were refused.
#[derive(Default)]
pub(super) struct Refusals {
    in_a_row: u32,
    /// How many there were before the current connection. Unless this one is refused too, the run is over.
    before: u32,
}

impl Refusals {
    pub fn dialled(&mut self) {
        self.before = std::mem::take(&mut self.in_a_row);
    }

    /// Counts a refusal of the current connection, and says whether it is beyond doubt.
    pub fn is_one_too_many(&mut self) -> bool {
        self.in_a_row = self.before.saturating_add(1);
        self.in_a_row >= REFUSALS_IN_A_ROW
    }
}

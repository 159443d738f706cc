use crate::error::{Error, Unsupported};
use crate::id::TaskId;

/// The wire format that a server or a client uses on its sockets. Both ends have to use the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// taskwire's own format, with which all of its guarantees apply.
    #[default]
    Native,
    /// The format of JStorm's Netty transport, for a link with JStorm at the other end. It needs the feature `jstorm`.
    ///
    /// It has no acknowledgement, credit, checksum, source task or end of stream, so less is promised:
    ///
    /// - `flush` means that the socket has taken everything, and that no connection has broken. `close` also waits
    ///   until the server hangs up or, on Linux, its host has taken every byte.
    /// - A broken connection may lose messages, which is reported as
    ///   [`Disconnected`](crate::LostReason::Disconnected). The client dials again, and sends the rest.
    /// - Every delivery's source is `TaskId(u32::MAX)`, and every channel ends as [`Lost`](crate::Lost).
    /// - A server stops reading a connection that has a quarter of its [`budget`](crate::ServerConfig::budget) queued.
    /// - What the format cannot carry fails with [`Error::Unsupported`].
    ///
    /// `docs/jstorm.md` has the details.
    #[cfg(feature = "jstorm")]
    JStorm,
}

impl Protocol {
    pub(crate) fn is_native(self) -> bool {
        self == Self::Native
    }

    /// Fails unless the protocol has a way to carry `what`.
    pub(crate) fn check(self, what: Unsupported) -> Result<(), Error> {
        if self.is_native() { Ok(()) } else { Err(Error::Unsupported(what)) }
    }

    pub(super) fn check_tls(self, is_on: bool) -> Result<(), Error> {
        if is_on && !self.is_native() {
            Err(Error::invalid_setting("tls", "JStorm does not speak TLS"))
        } else {
            Ok(())
        }
    }

    pub(super) fn check_peer_setting(self, setting: &'static str, is_set: bool) -> Result<(), Error> {
        if is_set && !self.is_native() {
            Err(Error::invalid_setting(setting, "JStorm's format cannot name or refuse a sender"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_target(self, target: TaskId) -> Result<(), Error> {
        if i16::try_from(target.0).is_ok() { Ok(()) } else { self.check(Unsupported::Target(target)) }
    }

    pub(crate) fn check_payload_len(self, len: usize) -> Result<(), Error> {
        if len == 0 { self.check(Unsupported::EmptyPayload) } else { Ok(()) }
    }
}

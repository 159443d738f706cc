//! One TLS connection as a non-blocking `Read + Write` that hides no work from the reactor: it answers `WouldBlock`
//! only when the socket has, so an event will follow.

use super::failure::{Failure, guarded};
use crate::io::socket::Socket;
use crate::peer::Identity;
use crate::wire::MAGIC;
use rustls::server::ParsedCertificate;
use rustls::{Connection, InvalidMessage};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::ops::Range;

/// rustls reads 4 KiB at a time, which is too little for a system call. Only a busy connection's buffer grows.
const READ_AHEAD: Range<usize> = 2 * 1024..64 * 1024;
/// The most that is encrypted for one write.
const WRITE_AHEAD: usize = 128 * 1024;

/// What a connection keeps between turns.
pub(super) struct Records {
    connection: Connection,
    stage: Stage,
    /// Ciphertext, of which rustls has yet to see `unfed`.
    input: Vec<u8>,
    unfed: Range<usize>,
    /// Plaintext that is encrypted, and that the writer has not yet been told is written.
    unreported: usize,
    failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The peer may yet prove to speak without TLS.
    FirstBytes,
    Handshake,
    Open,
    /// After a failure or this side's `close_notify`. Input is thrown away without being decrypted.
    Over,
}

impl Records {
    pub fn new(mut connection: Connection) -> Self {
        connection.set_buffer_limit(Some(WRITE_AHEAD));
        let input = vec![0; READ_AHEAD.start];
        Self { connection, stage: Stage::FirstBytes, input, unfed: 0..0, unreported: 0, failure: None }
    }

    pub fn is_handshaking(&self) -> bool {
        matches!(self.stage, Stage::FirstBytes | Stage::Handshake)
    }

    /// The public key that the peer has proved to hold.
    pub fn peer_identity(&self) -> Option<Identity> {
        let chain = self.connection.peer_certificates().filter(|_| self.stage == Stage::Open)?;
        let (leaf, certificates) = (chain.first()?, chain.iter().map(|it| it.as_ref().into()).collect());
        // What a custom verifier accepts need not be X.509: it may be a raw key.
        let key = ParsedCertificate::try_from(leaf).map(|parsed| parsed.subject_public_key_info());
        Some(Identity { key: key.as_deref().unwrap_or(leaf).into(), certificates })
    }

    /// What is behind an error, unless it is the socket's.
    pub fn take_failure(&mut self) -> Option<Failure> {
        self.failure.take()
    }

    fn check(&self) -> io::Result<()> {
        if self.failure.is_some() { Err(ErrorKind::InvalidData.into()) } else { Ok(()) }
    }

    fn fail(&mut self, failure: Failure) {
        (self.stage, self.failure) = (Stage::Over, Some(failure));
    }

    /// Has rustls take and process some of the input. It takes none while it holds plaintext.
    fn feed(&mut self) {
        let processed = guarded(|| {
            // Reading from memory fails only for a message above rustls's limit.
            let fed = self.connection.read_tls(&mut &self.input[self.unfed.clone()]);
            self.unfed.start += fed.map_err(|_| InvalidMessage::MessageTooLarge)?;
            self.connection.process_new_packets()
        });
        match processed {
            Ok(_) if self.connection.is_handshaking() => {}
            Ok(_) => self.stage = Stage::Open,
            Err(error) if self.connection.is_handshaking() => self.fail(Failure::Handshake(error)),
            Err(error) => self.fail(Failure::Traffic(error)),
        }
    }
}

pub(super) struct Stream<'a> {
    pub records: &'a mut Records,
    pub socket: &'a mut Socket,
}

impl Stream<'_> {
    /// Reads the socket once, and takes the handshake as far as that allows.
    pub fn shake_hands(&mut self) -> io::Result<()> {
        match self.read_ahead() {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer hung up in the TLS handshake")),
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let records = &mut *self.records;
        if records.stage == Stage::FirstBytes {
            let first = &records.input[records.unfed.clone()];
            if first.starts_with(&MAGIC) {
                records.fail(Failure::PlainPeer);
            } else if !MAGIC.starts_with(first) {
                records.stage = Stage::Handshake;
            }
        }
        while records.stage == Stage::Handshake && !records.unfed.is_empty() {
            records.feed();
        }
        records.check()
    }

    /// Sends what is left, with a `close_notify` if the connection is sound, and then shuts down writing.
    pub fn half_close(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.records.stage, Stage::Over) == Stage::Open {
            self.records.connection.send_close_notify();
        }
        self.flush()?;
        self.socket.half_close()
    }

    fn read_ahead(&mut self) -> io::Result<usize> {
        let Records { input, unfed, stage, .. } = &mut *self.records;
        if *stage == Stage::Open && unfed.end == input.len() {
            input.resize((2 * input.len()).min(READ_AHEAD.end), 0);
        }
        if *stage != Stage::FirstBytes {
            *unfed = 0..0;
        }
        let read = self.socket.read(&mut input[unfed.end..])?;
        unfed.end += read;
        Ok(read)
    }

    /// Decrypts what has been read ahead, until `buffer` is full. `None` means that no record is complete.
    fn decrypt(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let (records, mut filled) = (&mut *self.records, 0);
        while filled < buffer.len() {
            match records.connection.reader().read(&mut buffer[filled..]) {
                Ok(0) => return Ok(Some(filled)),
                Ok(read) => filled += read,
                Err(_) if records.stage == Stage::Open && !records.unfed.is_empty() => records.feed(),
                Err(_) => break,
            }
        }
        // The records before a bad one are sound, and go first.
        if filled > 0 { Ok(Some(filled)) } else { records.check().map(|()| None) }
    }
}

impl crate::endpoint::Stream for Stream<'_> {}

/// It reads the socket at most once a call, and answers `Interrupted` if that gave no plaintext. A peer thus cannot
/// get around the turn's budget with records that hold none.
///
/// An end without `close_notify` is an end like any other: only the protocol's own goodbye makes one clean.
impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.records.is_handshaking() {
            return Err(ErrorKind::WouldBlock.into());
        }
        if let Some(read) = self.decrypt(buffer)? {
            return Ok(read);
        }
        if self.read_ahead()? == 0 {
            return Ok(0);
        }
        self.decrypt(buffer)?.ok_or(ErrorKind::Interrupted.into())
    }
}

/// Bytes count as written only once the socket has all of their ciphertext, so that "flushed" means to an endpoint
/// what it does without TLS. After `WouldBlock` the caller therefore has to offer the same bytes again.
impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.records.check()?;
        self.flush()?;
        if self.records.stage != Stage::Open {
            return Err(ErrorKind::WouldBlock.into());
        }
        if self.records.unreported == 0 {
            self.records.unreported = self.records.connection.writer().write_vectored(slices)?;
            self.flush()?;
        }
        let wrote = self.records.unreported.min(slices.iter().map(|slice| slice.len()).sum());
        self.records.unreported -= wrote;
        Ok(wrote)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.records.connection.wants_write() {
            match self.records.connection.write_tls(self.socket) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

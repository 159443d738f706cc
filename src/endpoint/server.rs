//! One connection to a server, and after it breaks, the wait for its session to be resumed.

#[cfg(feature = "tls")]
use super::TlsEvent;
use super::host::{ConnectionPermit, Membership, Session};
use super::{Endpoint, Host, Identity, Incident, Turn, report};
use crate::event::LinkChange;
use crate::proto::{Link, Verdict, Want, invalid_data, judge_hello};
use crate::queue::Wakes;
use crate::reason::LostReason;
use crate::stats::SessionLabel;
use crate::sync::Mutex;
use crate::wire::{Hello, WireError, require};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

pub(crate) struct ServerEndpoint {
    connection: Option<(Link, ConnectionPermit)>,
    attachment: Option<Attachment>,
    peer: Option<SocketAddr>,
    identity: Option<Identity>,
    waker: Waker,
    membership: Membership,
}

/// This endpoint's claim on a session, which holds until a later connection resumes it.
struct Attachment {
    session: Arc<Mutex<Session>>,
    connection_number: u64,
    /// With a connection, when a reply is due; without one, when the session expires.
    due: Instant,
}

impl ServerEndpoint {
    /// Takes on a new connection, unless the server has too many. `waker` makes the carrier run the endpoint.
    pub fn accept(host: &Arc<Host>, peer: Option<SocketAddr>, waker: Waker, turn: &mut Turn<'_>) -> Option<Self> {
        let permit = host.admit_connection(peer, turn)?;
        let link = Link::new(&host.config().link, host.inbox.pool().clone(), turn.now);
        let membership = host.join(waker.clone());
        Some(Self { connection: Some((link, permit)), attachment: None, peer, identity: None, waker, membership })
    }

    /// Like [`accept`](Self::accept), for a client on the same thread.
    pub fn accept_local(host: &Arc<Host>, waker: Waker, turn: &mut Turn<'_>) -> Option<Self> {
        let mut endpoint = Self::accept(host, None, waker, turn)?;
        endpoint.link()?.never_time_out(turn.now);
        Some(endpoint)
    }

    fn host(&self) -> &Host {
        &self.membership.host
    }

    fn link(&mut self) -> Option<&mut Link> {
        self.connection.as_mut().map(|(link, _)| link)
    }

    fn report(&self, change: LinkChange, wakes: &mut Wakes) {
        report(&self.host().config().link, self.peer, change, wakes);
    }

    /// Reads before the handshake, and after the goodbye.
    fn read_unattached(&mut self, input: &mut dyn Read, turn: &mut Turn<'_>) -> io::Result<Result<usize, WireError>> {
        let Some((link, _)) = &mut self.connection else { return Ok(Ok(0)) };
        let mut verdict = None;
        let read = link.read(input, turn.scratch, turn.now, |frame| {
            require(verdict.is_none(), "the client did not wait for its welcome")?;
            verdict = Some(judge_hello(frame, &self.membership.host.config().link)?);
            Ok(())
        })?;
        if let Err(error @ WireError::Tls) = read {
            // A TLS client would take a bare hang-up for a cut. No goodbye follows, since this may be damaged magic.
            link.send_magic();
            link.hang_up(turn.now);
            self.host().note(Incident::Rejection, self.peer, &error, turn);
            turn.wakes.wake(&self.waker);
            return Ok(Ok(0));
        }
        let refusal = match verdict.filter(|_| read.is_ok()) {
            None => None,
            Some(Verdict::Refuse(reason)) => Some(reason),
            Some(Verdict::Admit(hello)) => self.attach(&hello, turn).err(),
        };
        if let Some(reason) = refusal {
            self.host().note(Incident::Rejection, self.peer, &reason, turn);
            self.report(LinkChange::Lost(reason.clone()), turn.wakes);
            if let Some(link) = self.link() {
                link.send_magic();
                link.leave(Some(reason), turn.now);
            }
        }
        Ok(read)
    }

    fn attach(&mut self, hello: &Hello, turn: &mut Turn<'_>) -> Result<(), LostReason> {
        let Some(shared) = self.host().session_for(hello, self.identity.as_ref(), turn)? else {
            self.connection = None;
            return Ok(());
        };
        let mut session = shared.lock();
        if session.ended.is_some() && hello.resume.is_some() {
            return Err(if self.host().is_closing() { LostReason::ServerClosed } else { LostReason::SessionExpired });
        }
        // A connection that was overtaken by a later one gets no answer: nobody is listening on it.
        let welcome = session.protocol.attach(hello, self.host().config(), turn.now);
        let (Some(welcome), Some((link, _))) = (welcome, &mut self.connection) else {
            self.connection = None;
            return Ok(());
        };
        session.ingress.set_label(SessionLabel::new(session.id, self.peer));
        session.ingress.attach(self.waker.clone(), turn.wakes);
        drop(session);
        link.send_magic();
        link.send(welcome.encode());
        link.open();
        self.attachment = Some(Attachment { session: shared, connection_number: hello.connection, due: turn.now });
        if hello.resume.is_some() {
            self.host().count_resume();
        }
        self.report(if hello.resume.is_some() { LinkChange::Resumed } else { LinkChange::Up }, turn.wakes);
        Ok(())
    }

    /// Reads into the session. A violation ends the session, since the client would only replay it.
    fn read_attached(&mut self, input: &mut dyn Read, turn: &mut Turn<'_>) -> io::Result<Result<usize, WireError>> {
        let (Some((link, _)), Some(attachment)) = (&mut self.connection, &self.attachment) else { return Ok(Ok(0)) };
        let session = &mut *attachment.session.lock();
        if session.ended.is_some() || !session.protocol.belongs_to(attachment.connection_number) {
            return Ok(Ok(0));
        }
        let read = link.read(input, turn.scratch, turn.now, |frame| {
            session.protocol.on_frame(frame, turn.now, |record| session.ingress.on_record(record, &frame, turn.wakes))
        })?;
        let host = &self.membership.host;
        if let Some(reason) = session.protocol.goodbye().cloned() {
            host.end_session(session, reason.unwrap_or(LostReason::ClientClosed), turn.wakes);
        } else if let Err(WireError::Violation(rule)) = read {
            host.note(Incident::Rejection, self.peer, &rule, turn);
            host.end_session(session, LostReason::Violation(rule.into()), turn.wakes);
        }
        Ok(if session.ended.is_some() { Ok(0) } else { read })
    }

    /// Lets go of a session that has ended, expired or moved to another connection.
    fn review_attachment(&mut self, turn: &mut Turn<'_>) {
        let Some(attachment) = &self.attachment else { return };
        let mut session = attachment.session.lock();
        if !session.protocol.belongs_to(attachment.connection_number) {
            drop(session);
            (self.attachment, self.connection) = (None, None);
            return;
        }
        if self.connection.is_none() && turn.now >= attachment.due {
            self.host().end_session(&mut session, LostReason::SessionExpired, turn.wakes);
        }
        let Some(reason) = session.ended.clone() else { return };
        let goodbye = session.protocol.goodbye().cloned();
        match &mut self.connection {
            Some((link, _)) if goodbye.is_none() => {
                link.send_messages(
                    session.ingress.collect_notices().into_iter().chain(session.protocol.reply(turn.now)),
                );
                link.leave(Some(reason.clone()), turn.now);
            }
            _ => self.connection = None,
        }
        drop(session);
        self.attachment = None;
        // Reading stopped when the session ended, and has to go on until the client hangs up.
        turn.wakes.wake(&self.waker);
        self.report(if goodbye == Some(None) { LinkChange::Closed } else { LinkChange::Lost(reason) }, turn.wakes);
    }
}

impl Endpoint for ServerEndpoint {
    fn read(&mut self, input: &mut dyn Read, turn: &mut Turn<'_>) -> io::Result<usize> {
        let read = if self.attachment.is_some() {
            self.read_attached(input, turn)?
        } else {
            self.read_unattached(input, turn)?
        };
        read.map_err(|error| {
            let incident = if error.is_damage() { Incident::Checksum } else { Incident::Rejection };
            self.host().note(incident, self.peer, &error, turn);
            invalid_data(error)
        })
    }

    fn advance(&mut self, turn: &mut Turn<'_>) {
        self.review_attachment(turn);
        let Some((link, _)) = &self.connection else { return };
        if let Err(cause) = link.check_deadline(turn.now) {
            if link.is_greeting() {
                self.host().note(Incident::Rejection, self.peer, &cause, turn);
            }
            self.disconnected(&cause, turn);
        } else if link.is_greeting() && self.host().is_closing() {
            self.connection = None;
        }
    }

    fn write(&mut self, output: &mut dyn Write, turn: &mut Turn<'_>) -> io::Result<usize> {
        let Some((link, _)) = &mut self.connection else { return Ok(0) };
        if let Some(attachment) = self.attachment.as_mut().filter(|_| link.is_flushed()) {
            let mut session = attachment.session.lock();
            if session.protocol.belongs_to(attachment.connection_number) {
                let notices = session.ingress.collect_notices();
                if !notices.is_empty() || turn.now >= session.protocol.reply_due() {
                    link.send_messages(notices.into_iter().chain(session.protocol.reply(turn.now)));
                }
                attachment.due = session.protocol.reply_due();
            }
        }
        link.write(output)
    }

    fn connected(&mut self, _: Option<SocketAddr>, _: &mut Turn<'_>) {
        debug_assert!(false, "a server never dials");
    }

    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        if self.connection.take().is_none() {
            return;
        }
        if let Some(attachment) = &mut self.attachment {
            attachment.due = turn.now + self.membership.host.config().link.session_timeout;
        }
        self.review_attachment(turn);
        if self.attachment.is_some() {
            self.report(LinkChange::Down(cause.to_string().into()), turn.wakes);
        }
    }

    #[cfg(feature = "tls")]
    fn on_tls(&mut self, event: TlsEvent, turn: &mut Turn<'_>) {
        let (incident, cause) = match event {
            TlsEvent::Identified(identity) => return self.identity = Some(identity),
            TlsEvent::Damaged(cause) => (Incident::Checksum, cause),
            // The client has seen damage, and counts it.
            _ if self.has_session() => return,
            TlsEvent::Failed(cause) | TlsEvent::Refused(cause) => (Incident::Rejection, cause),
        };
        self.host().note(incident, self.peer, &cause, turn);
        if let Some(link) = self.link().filter(|link| link.is_greeting()) {
            link.hang_up(turn.now);
        }
    }

    fn want(&self) -> Want {
        match (&self.connection, &self.attachment) {
            (Some((link, _)), _) => link.want(),
            (None, Some(_)) => Want::NoConnection,
            (None, None) => Want::Exit,
        }
    }

    fn has_session(&self) -> bool {
        self.connection.is_some() && self.attachment.is_some()
    }

    fn deadline(&self) -> Option<Instant> {
        let link = self.connection.as_ref().map(|(link, _)| link);
        // A reply cannot be built while the last one is unwritten; the socket's readiness will say when.
        let own =
            self.attachment.as_ref().filter(|_| link.is_none_or(Link::is_flushed)).map(|attachment| attachment.due);
        own.into_iter().chain(link.map(Link::deadline)).min()
    }
}

impl Drop for ServerEndpoint {
    fn drop(&mut self) {
        let mut wakes = Wakes::default();
        let Some(attachment) = &self.attachment else { return };
        let mut session = attachment.session.lock();
        if session.protocol.belongs_to(attachment.connection_number) {
            self.host().end_session(&mut session, LostReason::ReactorStopped, &mut wakes);
        }
    }
}

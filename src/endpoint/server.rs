//! One connection to a server, and after it breaks, the wait for its session to be resumed.

#[cfg(feature = "tls")]
use super::TlsEvent;
use super::{Endpoint, Stream, Turn, Wakers, repeat};
use crate::clock::{Absence, Clock};
use crate::event::LinkChange;
use crate::peer::{Facts, Identity, Peer};
use crate::proto::session::{Link, Refusal, Want, invalid_data, judge_hello, read_hello};
use crate::reason::LostReason;
use crate::shared::{ConnectionPermit, Inbox, InboxTasks, Incident, Membership, Session};
use crate::stats::SessionLabel;
use crate::sync::Mutex;
use crate::wake::Wakes;
use crate::wire::{Frame, Hello, Placed, Recipient, WireError, require};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct ServerEndpoint {
    connection: Option<(Link, ConnectionPermit)>,
    /// A hello that waits for the outcome of its offer.
    hello: Option<Box<Hello>>,
    attachment: Option<Attachment>,
    peer: Option<SocketAddr>,
    identity: Option<Identity>,
    /// Known once it has had a session.
    remote: Option<Peer>,
    wakers: Wakers,
    membership: Membership,
}

/// This endpoint's claim on a session, which holds until a later connection resumes it.
struct Attachment {
    session: Arc<Mutex<Session>>,
    connection_number: u64,
    /// With a connection, when a reply is due; without one, when the session expires.
    due: Instant,
}

/// Takes a connection's frames through its session to the tasks.
struct Intake<'a> {
    session: &'a mut Session,
    tasks: InboxTasks<'a>,
    clock: &'a Clock,
    /// When the turn began.
    now: Instant,
}

impl Recipient for Intake<'_> {
    fn on_frame(&mut self, frame: Frame<'_>) -> Result<(), WireError> {
        // The turn may have begun long before this frame came, and a round trip must never look shorter than it is.
        self.tasks.now = self.clock.now();
        let (Session { protocol, routes, .. }, mut placed) = (&mut *self.session, frame.placed);
        protocol.on_frame(frame, self.now, |record| match placed.take() {
            Some(placed) => routes.on_placed(placed, &mut self.tasks),
            None => routes.on_record(&record, |part| frame.share(part), &mut self.tasks),
        })
    }

    fn place(&mut self, placed: Placed) -> Option<&mut [u8]> {
        self.session.routes.place(placed)
    }
}

impl ServerEndpoint {
    /// Takes on a new connection, unless the server has too many.
    pub fn accept(inbox: &Arc<Inbox>, peer: Option<SocketAddr>, wakers: Wakers, turn: &mut Turn<'_>) -> Option<Self> {
        let permit = inbox.admit_connection(peer, turn.wakes)?;
        let link = Link::new(&inbox.config.link, inbox.pool.clone(), turn.now);
        let membership = inbox.join(wakers.turn.clone());
        Some(Self {
            connection: Some((link, permit)),
            hello: None,
            attachment: None,
            peer,
            identity: None,
            remote: None,
            wakers,
            membership,
        })
    }

    fn inbox(&self) -> &Inbox {
        &self.membership.inbox
    }

    fn link(&mut self) -> Option<&mut Link> {
        self.connection.as_mut().map(|(link, _)| link)
    }

    fn report(&self, change: LinkChange, turn: &mut Turn<'_>) {
        turn.report(self.membership.hook().as_ref(), self.remote.as_ref(), self.peer, change);
    }

    /// Reads before the handshake, and after the goodbye.
    fn read_unattached(&mut self, input: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<Result<usize, WireError>> {
        let Some((link, _)) = &mut self.connection else { return Ok(Ok(0)) };
        let mut hello = None;
        let read = link.read(input, turn.scratch, turn.now, &mut |frame: Frame<'_>| {
            require(hello.is_none() && self.hello.is_none(), "the client did not wait for its welcome")?;
            hello = Some(read_hello(frame)?);
            Ok(())
        })?;
        if let Err(error @ WireError::Tls) = read {
            // A TLS client would take a bare hang-up for a cut. No goodbye follows, since this may be damaged magic.
            link.send_magic();
            link.hang_up(turn.now);
            self.inbox().note(Incident::Rejection, self.peer, &error, turn.wakes);
            turn.wakes.wake(&self.wakers.turn);
            return Ok(Ok(0));
        }
        match hello.filter(|_| read.is_ok()) {
            Some(Ok(hello)) => self.hello = Some(hello.into()),
            Some(Err(reason)) => self.refuse(reason.clone(), Refusal::Other(reason), turn),
            None => {}
        }
        Ok(read)
    }

    /// When a client that has not answered is left on TCP, while there is still time to welcome it there.
    fn offer_deadline(&self) -> Option<Instant> {
        let (link, _) = self.connection.as_ref().filter(|_| self.hello.is_some())?;
        link.deadline().checked_sub(self.inbox().config.link.handshake_timeout / 2)
    }

    /// Answers the hello, once it is known which way the answer goes.
    fn greet(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) {
        let is_in_time = self.offer_deadline().is_some_and(|deadline| turn.now < deadline);
        let (Some(hello), Some((_, permit))) = (&self.hello, &mut self.connection) else { return };
        let (inbox, (epoch, worker)) = (&self.membership.inbox, self.membership.inbox.place());
        let is_welcome =
            matches!(judge_hello(hello, &inbox.config.link, epoch, worker), Ok(true)) && !inbox.is_closing();
        let has_rings = permit.want_rings(is_welcome && is_in_time && hello.offer.is_some());
        if stream.answer(hello.offer.as_ref().filter(|_| has_rings), turn).is_pending() {
            return;
        }
        let is_shared = permit.want_rings(stream.is_shared());
        if let Some(hello) = self.hello.take()
            && let Err(refusal) = self.attach(&hello, is_shared, turn)
        {
            self.refuse(refusal.reason(&hello.job, hello.epoch, &hello.worker), refusal, turn);
        }
    }

    fn refuse(&mut self, reason: LostReason, refusal: Refusal, turn: &mut Turn<'_>) {
        self.inbox().note(Incident::Rejection, self.peer, &reason, turn.wakes);
        self.report(LinkChange::Lost(reason), turn);
        if let Some(link) = self.link() {
            link.send_magic();
            link.send_messages([refusal.into_message()]);
            link.hang_up(turn.now);
        }
    }

    fn attach(&mut self, hello: &Hello, is_shared: bool, turn: &mut Turn<'_>) -> Result<(), Refusal> {
        let (epoch, worker) = self.inbox().place();
        if !judge_hello(hello, &self.inbox().config.link, epoch, worker)? {
            self.connection = None;
            return Ok(());
        }
        let (name, identity) = (hello.name.clone(), self.identity.clone());
        let peer =
            Facts { name, epoch: hello.epoch, address: self.peer, host: None, identity, origin: hello.origin }.into();
        let Some(shared) = self.inbox().session(&peer, hello.session, hello.resume, turn.wakes)? else {
            self.connection = None;
            return Ok(());
        };
        let mut session = shared.lock();
        let change = if session.protocol.is_new() { LinkChange::Up } else { LinkChange::Resumed };
        if session.ended.is_some() && change == LinkChange::Resumed {
            let reason = if self.inbox().is_closing() { LostReason::ServerClosed } else { LostReason::SessionExpired };
            return Err(Refusal::Other(reason));
        }
        // A connection that was overtaken by a later one gets no answer: nobody is listening on it.
        let welcome = session.protocol.attach(hello, &self.inbox().config, is_shared, turn.now);
        let (Some(welcome), Some((link, _))) = (welcome, &mut self.connection) else {
            self.connection = None;
            return Ok(());
        };
        let label = SessionLabel::new(session.secret, self.peer, is_shared);
        self.membership.inbox.attach(session.id, self.wakers.turn_unhurried.clone(), label, turn.wakes);
        self.remote = Some(session.routes.peer.clone());
        drop(session);
        link.send_magic();
        link.send(welcome.encode());
        link.open(welcome.options);
        self.attachment = Some(Attachment { session: shared, connection_number: hello.connection, due: turn.now });
        if hello.resume.is_some() {
            self.inbox().count(|counters| counters.resumes += 1);
        }
        self.report(change, turn);
        Ok(())
    }

    /// Reads into the session. A violation ends the session, since the client would only replay it.
    fn read_attached(&mut self, input: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<Result<bool, WireError>> {
        let (Some((link, _)), Some(attachment)) = (&mut self.connection, &self.attachment) else {
            return Ok(Ok(false));
        };
        let (session, inbox) = (&mut *attachment.session.lock(), &self.membership.inbox);
        if session.ended.is_some() || !session.protocol.belongs_to(attachment.connection_number) {
            return Ok(Ok(false));
        }
        let (tasks, mut outcome) = (inbox.tasks(turn.now, turn.wakes), Ok(()));
        let mut intake = Intake { session, tasks, clock: &inbox.clock, now: turn.now };
        let has_more = repeat(|| {
            let read = link.read(input, turn.scratch, turn.now, &mut intake)?;
            outcome = read.map(drop);
            Ok(read.ok().filter(|_| intake.session.protocol.goodbye().is_none()).unwrap_or(0))
        })?;
        if let Some(reason) = session.protocol.goodbye().cloned() {
            inbox.end_session(session, reason.unwrap_or(LostReason::ClientClosed), turn.wakes);
        } else if let Err(WireError::Violation(rule)) = outcome {
            inbox.note(Incident::Rejection, self.peer, &rule, turn.wakes);
            inbox.end_session(session, LostReason::Violation(rule.into()), turn.wakes);
        }
        Ok(if session.ended.is_some() { Ok(false) } else { outcome.map(|()| has_more) })
    }

    /// Counts bad bytes, and makes them a reason to drop the connection.
    fn reject(&self, error: WireError, turn: &mut Turn<'_>) -> io::Error {
        let incident = if error.is_damage() { Incident::Checksum } else { Incident::Rejection };
        self.inbox().note(incident, self.peer, &error, turn.wakes);
        invalid_data(error)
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
            self.inbox().end_session(&mut session, LostReason::SessionExpired, turn.wakes);
        } else if self.connection.is_none() {
            self.inbox().await_resume(session.id);
        }
        let Some(reason) = session.ended.clone() else { return };
        let goodbye = session.protocol.goodbye().cloned();
        match &mut self.connection {
            Some((link, _)) if goodbye.is_none() => {
                let notices = self.membership.inbox.collect_notices(session.id);
                link.send_messages(notices.into_iter().chain(session.protocol.reply(turn.now)));
                link.leave(self.membership.inbox.goodbye(&session.routes.peer, &reason), turn.now);
            }
            _ => self.connection = None,
        }
        self.membership.inbox.detach(session.id);
        drop(session);
        self.attachment = None;
        // Reading stopped when the session ended, and has to go on until the client hangs up.
        turn.wakes.wake(&self.wakers.turn);
        self.report(if goodbye == Some(None) { LinkChange::Closed } else { LinkChange::Lost(reason) }, turn);
    }
}

impl Endpoint for ServerEndpoint {
    fn read(&mut self, input: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        if self.attachment.is_some() {
            return self.read_attached(input, turn)?.map_err(|error| self.reject(error, turn));
        }
        let was_waiting = self.hello.is_some();
        let has_more = repeat(|| match self.hello {
            Some(_) if !was_waiting => Ok(0),
            _ => self.read_unattached(input, turn)?.map_err(|error| self.reject(error, turn)),
        })?;
        let has_hello = self.hello.is_some();
        self.greet(input, turn);
        // What follows a hello is read in the next turn.
        Ok(has_more || has_hello && !(was_waiting && self.hello.is_some()))
    }

    fn advance(&mut self, turn: &mut Turn<'_>) {
        self.inbox().pool.free_idle_spares(turn.now);
        self.review_attachment(turn);
        let Some((link, _)) = &self.connection else { return };
        if let Err(cause) = link.check_deadline(turn.now) {
            if link.is_greeting() {
                self.inbox().note(Incident::Rejection, self.peer, &cause, turn.wakes);
            }
            self.disconnected(&cause, turn);
        } else if link.is_greeting() && self.inbox().is_closing() {
            self.connection = None;
        }
    }

    fn write(&mut self, output: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        let Some((link, _)) = &mut self.connection else { return Ok(false) };
        let mut has_replied = false;
        repeat(|| {
            // A client that does not read then costs one reply, and one notice for each topic.
            if let Some(attachment) = self.attachment.as_mut().filter(|_| link.is_flushed() && !has_replied) {
                has_replied = true;
                let mut session = attachment.session.lock();
                if session.protocol.belongs_to(attachment.connection_number) {
                    let notices = self.membership.inbox.collect_notices(session.id);
                    turn.wakes.cancel(&self.wakers.turn_unhurried);
                    if !notices.is_empty() || turn.now >= session.protocol.reply_due() {
                        link.send_messages(notices.into_iter().chain(session.protocol.reply(turn.now)));
                    }
                    attachment.due = session.protocol.reply_due();
                }
            }
            link.write(output)
        })
    }

    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        if self.connection.take().is_none() {
            return;
        }
        if let Some(attachment) = &mut self.attachment {
            attachment.due = turn.now + self.membership.inbox.config.link.session_timeout;
        }
        self.review_attachment(turn);
        if self.attachment.is_some() {
            self.report(LinkChange::Down(cause.to_string().into()), turn);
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
        self.inbox().note(incident, self.peer, &cause, turn.wakes);
        if let Some(link) = self.link().filter(|link| link.is_greeting()) {
            link.hang_up(turn.now);
        }
    }

    fn excuse(&mut self, absence: Absence) {
        if let Some(link) = self.link() {
            link.excuse(absence);
        } else if let Some(attachment) = &mut self.attachment {
            absence.extend(&mut attachment.due, self.membership.inbox.config.link.session_timeout);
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
        own.into_iter().chain(link.map(Link::deadline)).chain(self.offer_deadline()).min()
    }
}

impl Drop for ServerEndpoint {
    fn drop(&mut self) {
        let mut wakes = Wakes::default();
        let Some(attachment) = &self.attachment else { return };
        let mut session = attachment.session.lock();
        if session.protocol.belongs_to(attachment.connection_number) {
            self.inbox().end_session(&mut session, LostReason::ReactorStopped, &mut wakes);
            self.inbox().detach(session.id);
        }
    }
}

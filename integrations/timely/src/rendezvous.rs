//! How the processes meet, in two rounds.
//!
//! First each one greets every other with the place that it takes it to have. A process that has been greeted rightly
//! by all then opens its pipes, and sends one byte through each. So no worker starts unless all agree, a stray process
//! never reaches a pipe, and each pipe has a channel whose loss its reader will hear of.

use crate::blame::Fault;
use crate::duplex::{Duplex, cause_of};
use crate::error::Error;
use crate::linger::{LINGER, linger};
use crate::port::Port;
use crate::shape::Shape;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;
use taskwire::{
    AsyncClient, Delivery, FlushError, IConnection, LostReason, Outbound, RecvError, TaskId, TaskQueue, pipe,
};

/// The task that takes greetings. A pipe's source and target are both its sender's index.
const GREETINGS: TaskId = TaskId(u32::MAX);
/// How often a process that waits for its peers looks whether a link to one of them has failed.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// How much of a wrong greeting is quoted.
const LONGEST_QUOTE: usize = 128;
const SERVER_CLOSED: taskwire::Error = taskwire::Error::Lost(LostReason::ServerClosed);

fn task_of(process: usize) -> TaskId {
    TaskId(process as u32)
}

/// Returns a stream for each process in order, and `None` for this one.
pub(crate) fn meet(port: &Arc<Port>, shape: &Shape, report: bool) -> Result<Vec<Option<Duplex>>, Error> {
    let mut meeting =
        Meeting { port, shape, report, peers: Vec::new(), greetings: None, readers: Vec::new(), writers: Vec::new() };
    meeting.hold().inspect_err(|_| port.abandon())
}

struct Meeting<'a> {
    port: &'a Arc<Port>,
    shape: &'a Shape,
    report: bool,
    peers: Vec<Peer>,
    /// The queues and pipes outlive a failure, so that a peer hears whom this process blames before it finds them gone.
    greetings: Option<TaskQueue>,
    readers: Vec<pipe::Reader>,
    writers: Vec<pipe::Writer>,
}

struct Peer {
    process: usize,
    client: AsyncClient,
    greeting: Greeting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Greeting {
    Awaited,
    Received,
    /// Its channel has finished, so dropping the queue fails nothing.
    Complete,
}

/// What has become of all that was sent to a peer.
enum Link {
    Confirmed,
    Pending,
    /// Its server closed without taking it.
    TurnedAway,
    Failed(taskwire::Error),
}

impl Peer {
    fn link(&self) -> Link {
        // Read first, so that a loss between the two calls does not pass for an orderly close.
        let is_closed = self.client.is_closed();
        match self.client.flush(Duration::ZERO).as_ref().map_err(FlushError::error) {
            Ok(()) if is_closed => Link::Failed(SERVER_CLOSED),
            Ok(()) => Link::Confirmed,
            Err(taskwire::Error::TimedOut) => Link::Pending,
            Err(taskwire::Error::Lost(LostReason::ServerClosed)) => Link::TurnedAway,
            Err(cause) => Link::Failed(cause.clone()),
        }
    }
}

impl Meeting<'_> {
    fn hold(&mut self) -> Result<Vec<Option<Duplex>>, Error> {
        let greetings = self.greetings.insert(self.port.server().register_queue(GREETINGS)?).clone();
        for process in self.shape.peers() {
            self.readers.push(pipe::Reader::new(self.port.server().register_queue(task_of(process))?));
            self.peers.push(Peer { process, client: self.greet(process), greeting: Greeting::Awaited });
        }
        // Peers that are between two dials get the time to find the same fault, and can then name it.
        self.await_greetings(greetings).inspect_err(|_| linger(LINGER, || false))?;
        self.greetings = None;
        let mut streams: Vec<_> = self.open_pipes()?.into_iter().map(Some).collect();
        streams.insert(self.shape.process(), None);
        self.port.settle(self.peers.iter().map(|peer| (peer.process, peer.client.clone())).collect());
        self.report("all processes are ready");
        Ok(streams)
    }

    fn report(&self, news: &str) {
        if self.report {
            println!("process {}: {news}", self.shape.process());
        }
    }

    fn blame(&self, process: usize, cause: taskwire::Error) -> Error {
        let Fault { process, cause } = self.port.trace(process, cause);
        Error::Peer { process, address: self.shape.address(process).into(), cause }
    }

    fn greet(&self, process: usize) -> AsyncClient {
        let address = self.shape.address(process);
        self.report(&format!("dialling process {process} at {address}"));
        let client = self.port.client(process);
        // These fail only if the client is lost already, which the next look at its link finds.
        if let Ok(mut channel) = client.channel(task_of(self.shape.process()), GREETINGS) {
            _ = channel.send(self.shape.describe(process).as_bytes());
            _ = channel.finish();
        }
        client
    }

    fn await_greetings(&mut self, greetings: TaskQueue) -> Result<(), Error> {
        loop {
            let delivered = self.check_own_greetings();
            if matches!(delivered, Ok(true)) && self.peers.iter().all(|peer| peer.greeting == Greeting::Complete) {
                return Ok(());
            }
            // A peer that left may have sent the reason before, so its greeting is looked at first.
            match greetings.recv_timeout(CHECK_INTERVAL) {
                Ok(delivery) => self.hear(delivery)?,
                Err(RecvError::TimedOut) => _ = delivered?,
                Err(_) => return Err(taskwire::Error::Closed.into()),
            }
        }
    }

    fn hear(&mut self, delivery: Delivery) -> Result<(), Error> {
        let process = delivery.source().0 as usize;
        let peer = self.peers.iter_mut().find(|peer| peer.process == process);
        match (delivery, peer) {
            (Delivery::Batch(batch), peer) => {
                let (theirs, ours) =
                    (batch.iter().next().unwrap_or_default(), self.shape.describe(self.shape.process()));
                if theirs != ours.as_bytes() {
                    let theirs = String::from_utf8_lossy(&theirs[..theirs.len().min(LONGEST_QUOTE)]).into();
                    return Err(Error::Disagreement { process, theirs, ours });
                }
                let peer = peer.filter(|peer| peer.greeting == Greeting::Awaited);
                peer.ok_or(Error::DuplicateProcess(process))?.greeting = Greeting::Received;
                self.port.recognise(process, batch.peer());
                self.report(&format!("process {process} has arrived"));
            }
            (Delivery::End(_), Some(peer)) if peer.greeting == Greeting::Received => peer.greeting = Greeting::Complete,
            (Delivery::Lost(lost), Some(_)) => {
                return Err(self.blame(process, taskwire::Error::Lost(lost.reason().clone())));
            }
            _ => {}
        }
        Ok(())
    }

    /// Says whether every peer holds this process's greeting.
    fn check_own_greetings(&mut self) -> Result<bool, Error> {
        let mut delivered = true;
        for index in 0..self.peers.len() {
            let process = self.peers[index].process;
            match self.peers[index].link() {
                Link::Confirmed => continue,
                Link::Pending => {}
                // That server never took the greeting, so it was the last job's on that address.
                Link::TurnedAway => {
                    self.port.redial(process)?;
                    self.peers[index].client = self.greet(process);
                }
                Link::Failed(cause) => return Err(self.blame(process, cause)),
            }
            delivered = false;
        }
        Ok(delivered)
    }

    fn check_links(&self) -> Result<(), Error> {
        self.peers.iter().try_for_each(|peer| match peer.link() {
            Link::Confirmed | Link::Pending => Ok(()),
            Link::TurnedAway => Err(self.blame(peer.process, SERVER_CLOSED)),
            Link::Failed(cause) => Err(self.blame(peer.process, cause)),
        })
    }

    fn open_pipes(&mut self) -> Result<Vec<Duplex>, Error> {
        let own = task_of(self.shape.process());
        for Peer { process, client, .. } in &self.peers {
            let mut writer = pipe::Writer::new(client.channel(own, own).map_err(|cause| self.blame(*process, cause))?);
            writer.write_all(&[0]).map_err(|error| self.blame(*process, cause_of(error)))?;
            self.writers.push(writer);
        }
        for (index, process) in self.shape.peers().enumerate() {
            self.readers[index].set_timeout(Some(CHECK_INTERVAL));
            while let Err(error) = self.readers[index].read_exact(&mut [0]) {
                if error.kind() != io::ErrorKind::TimedOut {
                    return Err(self.blame(process, cause_of(error)));
                }
                self.check_links()?;
            }
            self.readers[index].set_timeout(None);
        }
        let links = self.shape.peers().zip(self.readers.drain(..)).zip(self.writers.drain(..));
        Ok(links.map(|((process, reader), writer)| Duplex::new(process, reader, writer, self.port.clone())).collect())
    }
}

//! How the processes meet.
//!
//! The mesh's handshakes check that two processes agree. One that has joined all others opens its pipes, and sends one
//! byte through each. So no worker starts unless all agree, a stray process never reaches a pipe, and each pipe has a
//! channel whose loss its reader will hear of.

use crate::blame::Fault;
use crate::duplex::{Duplex, cause_of};
use crate::error::Error;
use crate::port::{LINGER, Port};
use crate::settings::PATIENCE;
use crate::shape::Shape;
use std::collections::BTreeSet;
use std::future::pending;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};
use taskwire::mesh::Change;
use taskwire::{AsyncClient, IConnection, LostReason, TaskId, pipe};

/// How often a process that waits for its peers looks whether a link to one of them has failed.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// A pipe's source and target are both its sender's index.
fn task_of(process: usize) -> TaskId {
    TaskId(process as u32)
}

/// Returns a stream for each process in order, and `None` for this one.
pub(crate) fn meet(port: &Arc<Port>, shape: &Shape, report: bool) -> Result<Vec<Option<Duplex>>, Error> {
    let mut meeting = Meeting { port, shape, report, peers: Vec::new() };
    meeting.hold().inspect_err(|_| port.abandon())
}

struct Meeting<'a> {
    port: &'a Arc<Port>,
    shape: &'a Shape,
    report: bool,
    /// The pipes outlive a failure, so that a peer hears whom this process blames before it finds them gone.
    peers: Vec<Peer>,
}

struct Peer {
    process: usize,
    client: AsyncClient,
    reader: pipe::Reader,
    writer: Option<pipe::Writer>,
    /// Its first byte has arrived.
    is_ready: bool,
    /// When a running job at its address first turned this process away.
    busy_since: Option<Instant>,
}

impl Meeting<'_> {
    fn hold(&mut self) -> Result<Vec<Option<Duplex>>, Error> {
        for process in self.shape.peers() {
            self.report(&format!("dialling process {process} at {}", self.shape.address(process)));
            let mut reader = pipe::Reader::new(self.port.mesh().server().register_queue(task_of(process))?);
            reader.set_timeout(Some(CHECK_INTERVAL));
            let client = self.port.client(process);
            self.peers.push(Peer { process, client, reader, writer: None, is_ready: false, busy_since: None });
        }
        // Peers that are between two dials get the time to find the same fault, and can then name it.
        self.await_peers().inspect_err(|_| self.port.linger(LINGER, pending::<()>()))?;
        self.port.settle(self.peers.iter().map(|peer| (peer.process, peer.client.clone())).collect());
        self.report("all processes are ready");
        let connect = |Peer { process, mut reader, writer, .. }| {
            reader.set_timeout(None);
            writer.map(|writer| Duplex::new(process, reader, writer, self.port.clone()))
        };
        let mut streams: Vec<_> = self.peers.drain(..).map(connect).collect();
        streams.insert(self.shape.process(), None);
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

    fn await_peers(&mut self) -> Result<(), Error> {
        loop {
            let has_joined = self.port.mesh().wait(CHECK_INTERVAL).is_ok();
            self.check_arrivals()?;
            (0..self.peers.len()).try_for_each(|index| self.check_link(index))?;
            if has_joined && self.exchange_first_bytes()? {
                return Ok(());
            }
        }
    }

    fn check_arrivals(&self) -> Result<(), Error> {
        let (mesh, blame, mut seen) = (self.port.mesh(), self.port.blame(), BTreeSet::new());
        if mesh.server().is_closed() {
            return Err(taskwire::Error::Closed.into());
        }
        let joined = std::iter::from_fn(|| mesh.try_recv().ok()).filter(|event| *event.change() == Change::Joined);
        for process in joined.filter_map(|event| blame.process_named(event.name())) {
            self.report(&format!("process {process} has arrived"));
        }
        let sessions = mesh.server().stats().peers.into_iter().filter(|session| session.connected);
        let mut processes = sessions.filter_map(|session| blame.process_named(session.peer.name()));
        processes.find(|&process| !seen.insert(process)).map_or(Ok(()), |twin| Err(Error::DuplicateProcess(twin)))
    }

    fn check_link(&mut self, index: usize) -> Result<(), Error> {
        let Peer { process, ref client, ref mut busy_since, .. } = self.peers[index];
        let Some(reason) = client.lost_reason() else { return Ok(()) };
        if reason == LostReason::Evicted {
            busy_since.get_or_insert_with(Instant::now);
        }
        match busy_since {
            // That job may be the last one on these addresses, and about to end.
            Some(since) if since.elapsed() < PATIENCE => {
                client.abort();
                (self.peers[index].client, self.peers[index].writer) = (self.port.redial(process)?, None);
                Ok(())
            }
            _ if reason == LostReason::Evicted => Err(Error::DuplicateProcess(self.shape.process())),
            _ => Err(self.blame(process, taskwire::Error::Lost(reason))),
        }
    }

    /// Says whether every pipe has had its first byte.
    fn exchange_first_bytes(&mut self) -> Result<bool, Error> {
        let own = task_of(self.shape.process());
        for peer in self.peers.iter_mut().filter(|peer| peer.writer.is_none()) {
            // These fail only if the client is lost, which the next look at its link finds.
            let writer = peer.client.channel(own, own).ok().map(pipe::Writer::new);
            peer.writer = writer.and_then(|mut writer| writer.write_all(&[0]).ok().map(|()| writer));
        }
        while let Some(index) = self.peers.iter().position(|peer| !peer.is_ready) {
            match self.peers[index].reader.read_exact(&mut [0]) {
                Ok(()) => self.peers[index].is_ready = true,
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Ok(false),
                Err(error) => return Err(self.blame(self.peers[index].process, cause_of(error))),
            }
        }
        Ok(self.peers.iter().all(|peer| peer.writer.is_some() && peer.client.lost_reason().is_none()))
    }
}

//! An aligner with a few sources. Each call returns once the server holds what it sent, so a test knows all that the
//! aligner can yield.

use crate::support::{DEADLINE, KIB, MIB, serve};
use std::time::Duration;
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Cause, Event, Input};
use taskwire::{AsyncClient, Channel, Outbound, Overtaken, QueueConfig, RecvError, Server, ServerConfig, TaskId};

pub const TARGET: TaskId = TaskId(100);
const HOUR: Duration = Duration::from_secs(3600);

pub fn input(source: u32) -> Input {
    Input::new(TaskId(source), TARGET)
}

pub struct Rig {
    pub aligner: Aligner,
    pub server: Server,
    client: AsyncClient,
}

impl Rig {
    /// The sources are numbered from 0.
    pub fn new<const N: usize>() -> (Self, [Source; N]) {
        Self::with(AlignerConfig::new())
    }

    pub fn with<const N: usize>(config: AlignerConfig) -> (Self, [Source; N]) {
        let (context, server) = serve(ServerConfig::new());
        let mut aligner = Aligner::new(config);
        let queue = server.register_queue_with(TARGET, QueueConfig::new().target_delay(HOUR)).unwrap();
        aligner.add_queue(&queue, (0..N as u32).map(TaskId));
        let rig = Self { aligner, client: context.connect_async(server.local_addr()).unwrap(), server };
        let sources = std::array::from_fn(|source| {
            // Under a target delay a channel has room for what was lately taken from it, and a test queues several items.
            let mut source = rig.open(source as u32);
            for _ in 0..4 {
                source.channel.send(&[0; 4 * KIB]).unwrap();
                queue.recv_timeout(DEADLINE).unwrap();
            }
            source.flush();
            source
        });
        (rig, sources)
    }

    pub fn open(&self, source: u32) -> Source {
        Source::open(&self.client, input(source))
    }

    /// Takes the next events, and leaves the rest.
    #[track_caller]
    pub fn take(&mut self, expected: &[&str]) {
        let mut events = Vec::new();
        while events.len() < expected.len() {
            // A local flush can return just before the queue has woken the aligner.
            match self.aligner.recv_timeout(DEADLINE) {
                Ok(event) => events.extend(describe(&event)),
                Err(error) => panic!("{error} after {events:?}, expected {expected:?}"),
            }
        }
        assert_eq!(events, expected);
    }

    /// Takes all the events that there are.
    #[track_caller]
    pub fn expect(&mut self, expected: &[&str]) {
        self.take(expected);
        assert_eq!(self.aligner.try_recv().map(|event| describe(&event)), Err(RecvError::Empty));
    }
}

pub struct Source {
    pub channel: Channel,
    client: AsyncClient,
}

impl Source {
    pub fn open(client: &AsyncClient, input: Input) -> Self {
        Self { channel: client.channel(input.source(), input.target()).unwrap(), client: client.clone() }
    }

    pub fn send(&mut self, message: &str) -> &mut Self {
        self.channel.send(message.as_bytes()).unwrap();
        self.flush()
    }

    /// Queues a message that a held channel cannot get credit for, so that it stays in the sender's view. A refused
    /// `try_send` would not show that, since a grant may be on its way.
    pub fn strand(&mut self) -> &mut Self {
        self.channel.send(&vec![0; MIB]).unwrap();
        self
    }

    pub fn marker(&mut self, id: u64) -> &mut Self {
        self.channel.send_marker(&Barrier::new(id).encode()).unwrap();
        self.flush()
    }

    /// All that came before is with the server, so there is no view to store.
    pub fn urgent(&mut self, id: u64) -> &mut Self {
        assert!(self.channel.send_urgent(&Barrier::new(id).encode()).unwrap().is_empty());
        self.flush()
    }

    /// Returns what the sender has to store, and does not wait.
    pub fn upgrade(&mut self, id: u64) -> Overtaken {
        let barrier = Barrier::new(id);
        barrier.cut(self.channel.send_urgent(&barrier.encode()).unwrap())
    }

    pub fn progress(&mut self, time: u64) -> &mut Self {
        self.channel.send_progress(time).unwrap();
        self.flush()
    }

    pub fn flush(&mut self) -> &mut Self {
        self.channel.flush(DEADLINE).unwrap();
        self
    }

    pub fn finish(self) {
        self.channel.finish().unwrap();
        self.client.flush(DEADLINE).unwrap();
    }

    pub fn lose(self) {
        drop(self.channel);
        self.client.flush(DEADLINE).unwrap();
    }
}

fn text(payload: &[u8]) -> String {
    String::from_utf8_lossy(payload).into()
}

/// A batch gives one line for each message, so that no test depends on how they were batched.
pub fn describe(event: &Event) -> Vec<String> {
    vec![match event {
        Event::Batch(batch) => return batch.iter().map(text).collect(),
        Event::Progress(time) => format!("progress {time}"),
        Event::Started(barrier) => format!("started {}", barrier.id()),
        Event::Snapshot { barrier, aligned: true, .. } => format!("aligned {}", barrier.id()),
        Event::Snapshot { barrier, .. } => format!("unaligned {}", barrier.id()),
        Event::Complete(checkpoint) => {
            let stored = checkpoint.in_flight().map(|messages| {
                assert_eq!(messages.len(), messages.iter().count());
                format!(", {}: {}", messages.input().source(), messages.iter().map(text).collect::<Vec<_>>().join(" "))
            });
            format!("complete {}{}", checkpoint.barrier().id(), stored.collect::<String>())
        }
        Event::Abandoned { barrier, cause, .. } => match cause {
            Cause::Superseded(later) => format!("{} superseded by {}", barrier.id(), later.id()),
            Cause::Lost(input) => format!("{} lost {}", barrier.id(), input.source()),
            Cause::Overlap(input) => format!("{} overlap {}", barrier.id(), input.source()),
            other => format!("{} {other:?}", barrier.id()),
        },
        Event::End(end) => format!("end {}", end.source()),
        Event::Lost(lost) => format!("lost {}", lost.source()),
        Event::Closed(task) => format!("closed {task}"),
        Event::Finished => "finished".into(),
        Event::Other(delivery) => format!("other {}", delivery.source()),
        Event::Undeclared(delivery) => format!("undeclared {}", delivery.source()),
        other => panic!("unknown event {other:?}"),
    }]
}

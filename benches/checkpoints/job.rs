//! A thread for each input, which floods it, and a consumer that keeps to a rate.

use crate::support::links::Workers;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use taskwire::{Channel, Delivery, QueueConfig, TaskId, TaskQueue};

/// How far a consumer that has overslept may catch up.
const SLACK: Duration = Duration::from_millis(2);

pub struct Job {
    /// In bytes of payload a second.
    pub rate: f64,
    busy_until: Instant,
    /// How many checkpoints have been started.
    started: Arc<AtomicU64>,
    idle: Vec<Channel>,
    senders: Vec<JoinHandle<()>>,
    queue: Option<TaskQueue>,
}

/// Ends when the queue is dropped.
fn flood(mut channel: Channel, size: usize, started: &AtomicU64) {
    let (payload, mut marked) = (vec![7; size], 0);
    while channel.send(&payload).is_ok() {
        if marked < started.load(Ordering::Relaxed) && channel.send_marker(b"barrier").is_ok() {
            marked += 1;
        }
    }
}

impl Job {
    pub fn start(queue: QueueConfig, [busy, idle]: [usize; 2], size: usize, rate: f64) -> Self {
        let (mut channels, queue) = Workers::new().link_with(TaskId(0), busy + idle, queue);
        for channel in &mut channels {
            // A target binds a sender only from its first credit.
            channel.send(&[]).unwrap();
            channel.flush(Duration::from_secs(10)).unwrap();
        }
        let (idle, started) = (channels.split_off(busy), Arc::<AtomicU64>::default());
        let spawn = |channel| {
            let started = started.clone();
            thread::spawn(move || flood(channel, size, &started))
        };
        let senders = channels.into_iter().map(spawn).collect();
        Self { rate, busy_until: Instant::now(), started, idle, senders, queue: Some(queue) }
    }

    /// Takes a delivery, and works on it for as long as the rate says. Also returns its bytes.
    fn consume(&mut self) -> (Delivery, usize) {
        let delivery = self.queue.as_ref().unwrap().recv().unwrap();
        let bytes = if let Delivery::Batch(batch) = &delivery { batch.iter().map(<[u8]>::len).sum() } else { 0 };
        let now = Instant::now();
        self.busy_until = self.busy_until.max(now - SLACK) + Duration::from_secs_f64(bytes as f64 / self.rate);
        thread::sleep(self.busy_until.saturating_duration_since(now));
        (delivery, bytes)
    }

    /// Returns the rate that it reached.
    pub fn consume_for(&mut self, time: Duration) -> f64 {
        let (started, mut bytes) = (Instant::now(), 0);
        while started.elapsed() < time {
            bytes += self.consume().1;
        }
        bytes as f64 / started.elapsed().as_secs_f64()
    }

    /// Each sender sends its marker once the send that it is in has returned. That wait is part of the time.
    pub fn checkpoint(&mut self) -> Duration {
        let (started, mut held) = (Instant::now(), Vec::new());
        self.started.fetch_add(1, Ordering::Relaxed);
        self.idle.iter_mut().for_each(|channel| channel.send_marker(b"barrier").unwrap());
        while held.len() < self.senders.len() + self.idle.len() {
            if let (Delivery::Marker(marker), _) = self.consume() {
                held.push(marker);
            }
        }
        started.elapsed()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.queue = None;
        self.senders.drain(..).for_each(|sender| sender.join().unwrap());
    }
}

//! What a sustained stream has gathered is never left behind.

use crate::rig::*;
use crate::support::{DEADLINE, wait_until};
use std::time::{Duration, Instant};
use taskwire::{ClientConfig, ServerConfig};

const LONGEST: Duration = Duration::from_secs(1);
const LEN: usize = 100;

/// It never blocks in the crate, since that would write what has gathered.
struct Stream {
    rig: Rig,
    flow: Flow,
    tally: Tally,
}

impl Stream {
    fn new(gather: Duration) -> Self {
        let rig = Rig::with(ServerConfig::new(), ClientConfig::new().gather(gather));
        let mut stream = Self { flow: rig.flow(1, LEN), rig, tally: Tally::new(LEN) };
        stream.burst();
        wait_until("the link is up", || stream.has_all());
        stream
    }

    fn burst(&mut self) {
        for _ in 0..20 {
            let message = numbered(SOURCE, TARGET, self.flow.sent, LEN);
            self.flow.sent += u64::from(self.flow.channel.try_send(message.payload()).is_ok());
        }
    }

    fn has_all(&mut self) -> bool {
        self.tally.take_all_that_is_held(&self.rig.queue);
        self.tally.total() == self.flow.sent
    }

    /// Sends bursts until twenty in a row are held back, which is far less than a frame.
    fn gather(&mut self) {
        let mut held = 0;
        wait_until("the stream gathers", || {
            let before = self.tally.total();
            self.burst();
            held = if self.has_all() || self.tally.total() > before { 0 } else { held + 1 };
            held == 20
        });
    }
}

#[test]
fn the_tail_of_a_stream_arrives_without_a_flush() {
    let mut stream = Stream::new(LONGEST);
    stream.gather();
    wait_until("the tail arrives", || stream.has_all());
}

/// Pushes so often that waiting for the timer each time would pass the deadline.
fn assert_pushes_out(push: impl Fn(&mut Flow)) {
    let mut stream = Stream::new(LONGEST);
    let deadline = Instant::now() + DEADLINE;
    for _ in 0..2 * DEADLINE.as_secs() {
        stream.gather();
        push(&mut stream.flow);
        wait_until("the tail arrives", || stream.has_all());
        assert!(Instant::now() < deadline, "the tails wait for the timer");
    }
}

#[test]
fn write_now_pushes_the_tail_out() {
    assert_pushes_out(|flow| flow.channel.write_now());
}

#[test]
fn a_flush_pushes_the_tail_out() {
    assert_pushes_out(|flow| block_on(flow.channel.flush_async()).unwrap());
}

#[test]
fn a_stream_arrives_with_gathering_turned_off() {
    let mut stream = Stream::new(Duration::ZERO);
    (0..1000).for_each(|_| stream.burst());
    wait_until("the tail arrives", || stream.has_all());
}

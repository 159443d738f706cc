//! What the client's program did in each recording. A change here needs a new recording from the same release.

use crate::support::{DEADLINE, wait_until};
use taskwire::{
    AsyncClient, Channel, Error, FlushError, IConnection, LinkConfig, LostReason, Outbound, TaskId, TaskMessage,
};

pub const TARGET: TaskId = TaskId(7);
pub const OTHER_TARGET: TaskId = TaskId(0x0102_0304);

pub fn link() -> LinkConfig {
    LinkConfig::new().job("job").epoch(300).worker("worker")
}

/// One byte repeated, which keeps the files short, between two others, which show a shift.
fn body(fill: u8, len: usize) -> Vec<u8> {
    (0..len).map(|at| if at == 0 || at == len - 1 { !fill } else { fill }).collect()
}

#[track_caller]
fn reason(outcome: Result<(), FlushError>) -> LostReason {
    match outcome.unwrap_err().error() {
        Error::Lost(reason) => reason.clone(),
        other => panic!("expected a loss, got {other:?}"),
    }
}

/// The window is 256 KiB, so credit pays for the message in fragments.
pub fn traffic(client: &AsyncClient) {
    let mut finished = client.channel(TaskId(1), TARGET).unwrap();
    for (fill, len) in (1..).zip([0, 1, 254, 255, 3000, 140_000]) {
        finished.send(&body(fill, len)).unwrap();
    }
    finished.send_marker(b"barrier").unwrap();
    finished.send(b"after the barrier").unwrap();
    finished.finish().unwrap();
    client.flush(DEADLINE).unwrap();

    let mut dropped = client.channel(TaskId(u32::MAX), OTHER_TARGET).unwrap();
    dropped.send(b"last words").unwrap();
    dropped.flush(DEADLINE).unwrap();
    drop(dropped);
    client.send(TaskMessage::control(TaskId(2), TARGET, "heartbeat")).unwrap();
    client.send(TaskMessage::new(TaskId(3), TARGET, "owned")).unwrap();
    client.close(DEADLINE).unwrap();
}

/// The window is 4 KiB, so the first message needs a reservation.
pub fn reservation(client: &AsyncClient) {
    let mut channel = client.channel(TaskId(1), TARGET).unwrap();
    channel.send(&body(1, 10_000)).unwrap();
    channel.send(b"small").unwrap();
    channel.finish().unwrap();
    client.close(DEADLINE).unwrap();
}

/// The first channel borrows and goes idle. The consumer then rests, so the second one asks in vain.
pub fn recall(client: &AsyncClient) {
    let channels = [1, 2].map(|source| {
        let mut channel = client.channel(TaskId(source), TARGET).unwrap();
        (0..30).for_each(|fill| channel.send(&body(fill, 1000)).unwrap());
        channel.flush(DEADLINE).unwrap();
        channel
    });
    channels.into_iter().for_each(|channel| channel.finish().unwrap());
    client.close(DEADLINE).unwrap();
}

/// The queue's capacity is 4 KiB, and its consumer starts at the control message.
pub fn pause(client: &AsyncClient) {
    pause_on(client, client.channel(TaskId(1), TARGET).unwrap(), |_| {});
}

/// `after_each` message must send nothing.
pub fn pause_on(client: &AsyncClient, mut channel: Channel, after_each: fn(&mut Channel)) {
    for (fill, len) in [(1, 3500), (2, 100)] {
        channel.send(&body(fill, len)).unwrap();
        after_each(&mut channel);
        channel.flush(DEADLINE).unwrap();
    }
    wait_until("the task is paused", || !client.available(TARGET));
    client.send(TaskMessage::control(TaskId(1), TARGET, "start")).unwrap();
    wait_until("the task is released", || client.available(TARGET));
    channel.finish().unwrap();
    client.close(DEADLINE).unwrap();
}

/// The window is 4 KiB, and the queue is dropped while the second message waits for credit.
pub fn refusal(client: &AsyncClient) {
    let mut channel = client.channel(TaskId(1), TARGET).unwrap();
    (1..=2).for_each(|fill| channel.send(&body(fill, 3000)).unwrap());
    let error = channel.flush(DEADLINE).unwrap_err();
    assert_eq!((error.not_sent(), error.unconfirmed()), (1, 0));
    assert_eq!(reason(Err(error)), LostReason::QueueDropped);
    let mut other = client.channel(TaskId(1), OTHER_TARGET).unwrap();
    other.send(b"unharmed").unwrap();
    other.finish().unwrap();
    assert_eq!(reason(client.close(DEADLINE)), LostReason::QueueDropped);
}

pub fn server_close(client: &AsyncClient) {
    let mut channel = client.channel(TaskId(1), TARGET).unwrap();
    channel.send(b"held").unwrap();
    wait_until("the server has said goodbye", || client.is_closed());
    let error = channel.send(b"too late").unwrap_err();
    assert!(matches!(error.error(), Error::Lost(LostReason::ServerClosed)), "{error}");
}

/// The server's job is named `other`.
pub fn wrong_job(client: &AsyncClient) {
    wait_until("the server has refused", || client.is_closed());
    let error = client.send(TaskMessage::new(TaskId(1), TARGET, "unheard")).unwrap_err();
    assert!(matches!(error.error(), Error::Lost(LostReason::WrongPeer(text)) if text.contains("other")), "{error}");
}

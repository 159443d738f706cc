//! The public handles' calls as single attempts, since nothing may block in a simulation.
//!
//! An attempt with a signal has it raised when another may go better. One without is a `try_` call.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use taskwire::internals::network::Signal;
use taskwire::{Bytes, Channel, Error, Overtaken, SendError};

/// A call that has begun and not returned. Dropping it cancels it.
pub type Pending<T> = Pin<Box<dyn Future<Output = T>>>;

/// A call that waits beside the others, and is polled only when it has been woken.
pub struct Watch<T> {
    call: Pending<T>,
    signal: Signal,
    pub outcome: Option<T>,
}

impl<T> Watch<T> {
    pub fn new(call: impl Future<Output = T> + 'static) -> Self {
        let mut watch = Self { call: Box::pin(call), signal: Signal::default(), outcome: None };
        watch.poll();
        watch
    }

    pub fn poll(&mut self) {
        if self.outcome.is_none()
            && self.signal.take()
            && let Poll::Ready(outcome) = self.call.as_mut().poll(&mut context(&self.signal))
        {
            self.outcome = Some(outcome);
        }
    }
}

pub fn context(signal: &Signal) -> Context<'_> {
    Context::from_waker(signal.waker())
}

/// Polls `call` once, and cancels it unless it is ready.
pub fn once<T>(call: impl Future<Output = T>) -> Poll<T> {
    pin!(call).poll(&mut Context::from_waker(Waker::noop()))
}

/// A `try_` call's outcome, as a polled call would give it.
pub fn tried<T, P>(outcome: Result<T, SendError<P>>) -> Poll<Result<T, Error>> {
    match outcome {
        Err(error) if error.is_full() => Poll::Pending,
        outcome => Poll::Ready(outcome.map_err(cause)),
    }
}

pub fn cause<T>(error: SendError<T>) -> Error {
    error.error().clone()
}

pub fn send(channel: &mut Channel, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<(), Error>> {
    match signal {
        Some(signal) => channel.poll_send(&mut context(signal), payload).map_err(cause),
        None => tried(channel.try_send(payload)),
    }
}

pub fn send_bytes(channel: &mut Channel, payload: &Bytes, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
    match signal {
        Some(signal) => channel.poll_send_bytes(&mut context(signal), payload).map_err(cause),
        None => tried(channel.try_send_bytes(payload.clone())),
    }
}

/// Cuts the payload at places that its length decides.
pub fn send_parts(channel: &mut Channel, payload: &Bytes, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
    let (first, second) = (payload.len() % 300 / 2, payload.len() / 3 * 2);
    let parts = [
        payload.slice(..first),
        Bytes::new(),
        payload.slice(first..second.max(first)),
        payload.slice(second.max(first)..),
    ];
    match signal {
        Some(signal) => channel.poll_send_parts(&mut context(signal), &parts).map_err(cause),
        None => tried(channel.try_send_parts(&parts)),
    }
}

pub fn send_with(channel: &mut Channel, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<(), Error>> {
    let mut has_run = false;
    let fill = |room: &mut [u8]| {
        room.copy_from_slice(payload);
        has_run = true;
    };
    let sent = match signal {
        Some(signal) => channel.poll_send_with(&mut context(signal), payload.len(), fill).map_err(cause),
        None => tried(channel.try_send_with(payload.len(), fill)),
    };
    assert_eq!(has_run, matches!(sent, Poll::Ready(Ok(()))), "a closure runs if and only if its message is sent");
    sent
}

pub fn send_marker(channel: &mut Channel, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<(), Error>> {
    match signal {
        Some(signal) => channel.poll_send_marker(&mut context(signal), payload).map_err(cause),
        None => tried(channel.try_send_marker(payload)),
    }
}

pub fn send_urgent(channel: &mut Channel, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<Overtaken, Error>> {
    match signal {
        Some(signal) => channel.poll_send_urgent(&mut context(signal), payload).map_err(cause),
        None if payload.len().is_multiple_of(2) => tried(channel.try_send_urgent(payload)),
        None => once(channel.send_urgent_async(payload)).map_err(cause),
    }
}

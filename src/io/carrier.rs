//! Carries an endpoint's bytes over TCP.

use super::Dialler;
use super::layer::Layer;
use super::reactor::{Io, Next, Service};
use super::socket::Socket;
use crate::endpoint::{Endpoint, Turn, pump};
use crate::proto::Want;
use mio::event::Event;
use std::io;
use std::task::Poll;

pub(crate) struct Carrier<E> {
    /// An accepted socket, which can be registered only on the loop that it was dealt to.
    unregistered: Option<Socket>,
    socket: Option<Socket>,
    dialler: Option<Dialler>,
    layer: Option<Box<dyn Layer>>,
    /// Last, so that the socket is closed by the time the endpoint's end is announced.
    endpoint: E,
}

impl<E: Endpoint> Carrier<E> {
    pub fn dialling(endpoint: E, dialler: Dialler) -> Self {
        Self { unregistered: None, socket: None, dialler: Some(dialler), layer: None, endpoint }
    }

    pub(super) fn accepted(endpoint: E, socket: Socket) -> Self {
        Self { unregistered: Some(socket), socket: None, dialler: None, layer: None, endpoint }
    }

    pub fn through(self, layer: Option<Box<dyn Layer>>) -> Self {
        Self { layer, ..self }
    }

    /// Says whether the endpoint could go on at once.
    fn transfer(&mut self, io: &Io<'_>, turn: &mut Turn<'_>) -> io::Result<bool> {
        if let Some(socket) = self.unregistered.take() {
            self.socket.insert(socket).register(io)?;
        }
        let Some(socket) = &mut self.socket else {
            self.endpoint.advance(turn);
            return Ok(false);
        };
        if let Some(layer) = &mut self.layer {
            return layer.transfer(&mut self.endpoint, socket, turn);
        }
        let has_more = pump(&mut self.endpoint, socket, turn)?;
        if self.endpoint.want() == Want::HalfClose {
            socket.half_close()?;
        }
        Ok(has_more)
    }

    fn close_socket(&mut self, io: &Io<'_>) {
        if let Some(mut socket) = self.socket.take() {
            self.layer.iter_mut().for_each(|layer| layer.close(&mut socket));
            socket.close(io);
        }
    }
}

impl<E: Endpoint> Service for Carrier<E> {
    fn on_event(&mut self, event: &Event) {
        self.socket.iter_mut().for_each(|socket| socket.on_event(event));
        self.dialler.iter_mut().for_each(|dialler| dialler.on_event(event));
    }

    fn run(&mut self, io: &Io<'_>, turn: &mut Turn<'_>) -> Next {
        let has_more = self.transfer(io, turn).unwrap_or_else(|cause| {
            self.close_socket(io);
            self.endpoint.disconnected(&cause, turn);
            false
        });
        let want = self.endpoint.want();
        if !matches!(want, Want::Traffic | Want::HalfClose) {
            self.close_socket(io);
        }
        match (want, &mut self.dialler) {
            (Want::Dial, Some(dialler)) => {
                match dialler.poll(io, turn.now) {
                    Poll::Pending => {
                        return Next::Wait(self.endpoint.deadline().into_iter().chain(dialler.deadline()).min());
                    }
                    Poll::Ready(Ok((socket, address))) => {
                        self.socket = Some(socket);
                        self.layer.iter_mut().for_each(|layer| layer.dialled(address));
                        self.endpoint.connected(Some(address), turn);
                    }
                    Poll::Ready(Err(cause)) => self.endpoint.disconnected(&cause, turn),
                }
                Next::Again
            }
            (Want::Exit, dialler) => {
                dialler.iter_mut().for_each(|dialler| dialler.cancel(io));
                Next::Done
            }
            (_, dialler) => {
                dialler.iter_mut().filter(|_| self.endpoint.has_session()).for_each(Dialler::prove);
                if has_more { Next::Again } else { Next::Wait(self.endpoint.deadline()) }
            }
        }
    }
}

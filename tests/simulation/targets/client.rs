//! A client whose server sends anything.

use super::codec::{broken_rule, decode_link, frames, link};
use super::invent::{self, MAX_CHANNELS, MAX_MESSAGE_SIZE, WINDOW};
use super::{Reached, name_of};
use crate::calls::once;
use crate::dice::Dice;
use std::io::{Read, Write};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::{Network, Path, Shape, Socket};
use taskwire::internals::wire::{Ending, FrameKind, LinkMessage, MAGIC, Places, Record, Seq, data_frame};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Error, FlushError, IConnection, LinkConfig, LostReason, Outbound, TaskId,
    TaskMessage,
};

const BUDGET: usize = 4 * WINDOW;
const TIMEOUT: Duration = Duration::from_secs(2);

/// The server that the input plays.
#[derive(Default)]
struct Stranger {
    socket: Option<Socket>,
    heard: Vec<u8>,
    received: Seq,
    has_refused_control: bool,
    reached: Reached,
}

impl Stranger {
    fn write(&mut self, bytes: &[u8]) {
        self.socket.iter_mut().for_each(|socket| _ = socket.write(bytes));
    }

    /// Whatever it has been told, a client writes well-formed frames.
    fn read(&mut self) {
        self.socket.iter_mut().for_each(|socket| _ = socket.read_to_end(&mut self.heard));
        let (frames, error) = frames(&self.heard, usize::MAX);
        assert_eq!(error, None, "the client wrote a malformed frame");
        let mut is_aborted = false;
        for (kind, body) in &frames {
            if *kind == FrameKind::Link {
                self.reached.extend(decode_link(body).unwrap().iter().filter_map(broken_rule));
            } else if *kind == FrameKind::Data {
                let (seq, records) = data_frame(body).unwrap();
                let records = records.map(|record| record.expect("the client wrote a malformed record"));
                let records = records.inspect(|record| {
                    is_aborted |= matches!(record, Record::End { ending: Ending::Lost(LostReason::Aborted), .. });
                });
                self.reached.extend(records.map(|record| name_of(&record)));
                self.received = self.received.max(seq);
            }
        }
        self.reached.extend(is_aborted.then(|| "an aborted channel".into()));
    }

    /// Hangs up, and answers the next dial with `greeting`.
    fn accept(&mut self, network: &mut Network, greeting: &[u8]) {
        (self.socket, self.heard) = (None, Vec::new());
        network.run_for(Duration::from_millis(20));
        self.socket = std::iter::from_fn(|| network.accept_bare()).last();
        self.write(&MAGIC);
        self.write(greeting);
    }

    fn act(&mut self, dice: &mut Dice<'_>, network: &mut Network) {
        match dice.index(16) {
            0 | 1 => {
                // Chance would seldom name a limit that lets a channel open.
                let places = Places {
                    limit: dice.pick(&[u64::MAX, 1, 3]),
                    credit: dice.pick(&[WINDOW as u64, 0]),
                    ..Places::default()
                };
                self.write(&link(&[0, 1].map(|task| LinkMessage::Places(TaskId(task), places))).to_vec());
            }
            2..=7 => {
                let messages: Vec<_> = (0..dice.pick(&[1, 1, 2, 3])).map(|_| invent::control(dice)).collect();
                self.has_refused_control |= messages.iter().any(|it| matches!(it, LinkMessage::RefuseControl { .. }));
                self.write(&link(&messages).to_vec());
            }
            8..=10 => {
                self.read();
                self.write(&link(&[LinkMessage::Ack(self.received)]).to_vec());
            }
            11 => {
                // It may be a well-formed refusal too.
                self.has_refused_control = true;
                self.write(&invent::garbage(dice));
            }
            12 => self.accept(network, &invent::plain_welcome(self.received).encode().to_vec()),
            13 => self.accept(network, &invent::welcome(dice).encode().to_vec()),
            14 => self.accept(network, &[]),
            _ => self.write(&invent::welcome(dice).encode().to_vec()),
        }
    }
}

/// The client's user.
struct User {
    client: AsyncClient,
    channels: [Option<Channel>; 3],
    /// With this many channels on their way, `channel` might block.
    most_channels: usize,
    accepted: u64,
    control_messages: u64,
    reached: Reached,
}

impl User {
    fn act(&mut self, dice: &mut Dice<'_>) {
        let index = dice.index(self.channels.len());
        let (source, slot) = (TaskId(index as u32), &mut self.channels[index]);
        if slot.is_none() && self.client.stats().channels.len() < self.most_channels {
            *slot = self.client.channel(source, TaskId(0)).ok();
        }
        let Some(channel) = slot else { return };
        self.reached.extend(channel.lost_reason().map(|reason| name_of(&reason)));
        let sent = match dice.index(23) {
            0..=6 => channel.try_send(invent::payload(dice)).is_ok(),
            7 | 8 => channel.try_send_marker(invent::payload(dice)).is_ok(),
            9 | 10 => {
                self.control_messages += 1;
                self.client.try_send(TaskMessage::control(source, source, invent::payload(dice).to_vec())).is_ok()
            }
            11 => self.client.try_send(TaskMessage::new(source, TaskId(1), invent::payload(dice).to_vec())).is_ok(),
            12 => return drop(slot.take().map(Channel::finish)),
            13 => return *slot = None,
            14 => return drop(once(self.client.flush_async())),
            15 => return drop(once(self.client.close_async())),
            20 => return slot.take().into_iter().for_each(Channel::abort),
            21 => return self.reached.extend(self.client.take_loss().map(|loss| cause_of(&loss))),
            22 => return self.client.abort(),
            // Neither is counted in a failed close.
            16 | 17 => match channel.try_send_urgent(invent::payload(dice)) {
                Ok(view) => return assert!(view.iter().count() == view.len() && view.len() as u64 <= self.accepted),
                Err(error) => return self.reached.extend([name_of(error.error())]),
            },
            _ => return drop(channel.send_progress(invent::number(dice))),
        };
        self.accepted += u64::from(sent);
    }
}

fn cause_of(loss: &FlushError) -> String {
    let Error::Lost(reason) = loss.error() else { panic!("a loss has no reason: {loss}") };
    name_of(reason)
}

/// Whatever a server sends, the client keeps its bounds, and once the server is gone it ends in good time.
pub fn client_session(input: &[u8]) -> Reached {
    let (dice, mut network) = (&mut Dice::Scripted(input), Network::new(0));
    let link = LinkConfig::new().max_message_size(MAX_MESSAGE_SIZE);
    let link = link.handshake_timeout(TIMEOUT).silence_timeout(TIMEOUT).session_timeout(TIMEOUT);
    let config = ClientConfig::new().link(link).guaranteed_buffer(WINDOW).max_buffer(BUDGET).budget(BUDGET);
    let config = config.connect_timeout(TIMEOUT).queue_timeout(TIMEOUT / 4);
    let path = Path::new(Shape { latency: Duration::ZERO, capacity: 32 * 1024, longest_transfer: None });
    network.bind_bare();
    let client = network.connect(config, &path).unwrap();
    let (mut stranger, is_plain) = (Stranger::default(), !dice.one_in(4));
    let (most_channels, (channels, reached)) = (if is_plain { 2 * MAX_CHANNELS } else { 2 }, Default::default());
    let mut user = User { client, channels, most_channels, accepted: 0, control_messages: 0, reached };
    if is_plain {
        stranger.accept(&mut network, &invent::plain_welcome(Seq(0)).encode().to_vec());
        network.run_for(Duration::ZERO);
        assert_eq!(user.client.stats().connections, 1, "the handshake failed");
    }
    while !dice.is_spent() {
        match dice.index(8) {
            0..=3 => stranger.act(dice, &mut network),
            4..=6 => user.act(dice),
            _ => network.run_for(dice.millis(&[1, 30, 600, 2100])),
        }
        // Otherwise the next action comes before the client has had its turn.
        if !dice.one_in(4) {
            network.run_for(Duration::ZERO);
        }
        let stats = user.client.stats();
        // One message may overdraw the budget.
        assert!(stats.borrowed_bytes <= (BUDGET + MAX_MESSAGE_SIZE) as u64, "above the budget: {stats:?}");
    }

    stranger.read();
    _ = once(user.client.close_async());
    network.run_for(5 * TIMEOUT);
    let (Poll::Ready(closed), 0) = (once(user.client.close_async()), network.endpoints()) else {
        panic!("the client hangs")
    };
    if let Err(error) = closed {
        // A server that refuses a control message and never acknowledges it has it counted twice.
        let most = user.accepted + if stranger.has_refused_control { user.control_messages } else { 0 };
        assert!(error.not_sent() + error.unconfirmed() <= most, "\"{error}\" of {most}");
    }
    assert_eq!(user.client.stats().borrowed_bytes, 0, "a loan was never repaid");
    &stranger.reached | &user.reached
}

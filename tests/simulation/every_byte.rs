//! One short exchange, broken at each of its bytes in turn.

use crate::pair::{Pair, SESSION_TIMEOUT, SOURCE, Seen, TARGET, WINDOW, send};
use taskwire::internals::network::{Direction, Fault, Trap};
use taskwire::{IConnection, Outbound, RecvError, Stats, TaskMessage};

/// Sends one of everything, and checks that exactly that arrives. Returns the pair when all is over.
fn exchange(traps: &[Trap]) -> Pair {
    let mut pair = Pair::new();
    traps.iter().for_each(|trap| pair.path.plan_trap(*trap));
    let mut channel = pair.client.channel(SOURCE, TARGET).unwrap();
    // No window covers it, so it needs a reservation and travels in fragments.
    let large: Vec<u8> = (0..WINDOW).map(|index| (index % 251) as u8).collect();
    let mut sent = vec![send(&mut channel, b"first"), send(&mut channel, b""), send(&mut channel, &large)];
    channel.try_send_marker(b"barrier").unwrap();
    sent.extend([Seen::Marker(b"barrier".to_vec()), send(&mut channel, b"last"), Seen::End]);
    let control = TaskMessage::control(SOURCE, TARGET, "pause");
    pair.client.try_send(control.clone()).unwrap();
    channel.finish().unwrap();

    let (closed, mut seen) = pair.close();
    assert!(closed.is_ok(), "{traps:?}: {closed:?}");
    seen.extend(pair.consume_for(2 * SESSION_TIMEOUT));
    assert!(seen == sent, "{traps:?}: {seen:?}");
    assert_eq!(pair.server.control_queue().try_recv(), Ok(control), "{traps:?}");
    assert_eq!(pair.server.control_queue().try_recv(), Err(RecvError::Empty), "{traps:?}");
    let Stats { sessions, borrowed_bytes, .. } = pair.server.stats();
    assert_eq!((sessions, borrowed_bytes, pair.network.endpoints()), (0, 0, 0), "{traps:?}");
    pair
}

/// Places the fault before each byte of the exchange, and checks that the runs were really disturbed.
fn at_every_byte(direction: Direction, fault: impl Fn(usize) -> Fault) {
    let undisturbed = exchange(&[]);
    assert_eq!(undisturbed.path.dials().len(), 1);
    let len = undisturbed.path.written(direction);
    let redialled =
        (0..len).filter(|&after| exchange(&[Trap { direction, after, fault: fault(after) }]).path.dials().len() > 1);
    // Only the goodbye can be lost without a second connection.
    let (redialled, goodbye) = (redialled.count(), 32);
    assert!(len > 3 * goodbye && redialled + goodbye >= len, "{redialled} of {len} runs dialled again");
}

fn flip_one_bit(offset: usize) -> Fault {
    Fault::Flip(1 << (offset % 8))
}

#[test]
fn a_cut_at_any_byte_towards_the_server_loses_nothing() {
    at_every_byte(Direction::ToServer, |_| Fault::Cut);
}

#[test]
fn a_cut_at_any_byte_towards_the_client_loses_nothing() {
    at_every_byte(Direction::ToClient, |_| Fault::Cut);
}

#[test]
fn a_flip_at_any_byte_towards_the_server_loses_nothing() {
    at_every_byte(Direction::ToServer, flip_one_bit);
}

#[test]
fn a_flip_at_any_byte_towards_the_client_loses_nothing() {
    at_every_byte(Direction::ToClient, flip_one_bit);
}

#[test]
fn silence_from_any_byte_towards_the_client_loses_nothing() {
    at_every_byte(Direction::ToClient, |_| Fault::BlackHole);
}

#[test]
fn a_second_fault_at_any_byte_of_a_resume_loses_nothing() {
    let first = Trap { direction: Direction::ToServer, after: WINDOW / 2, fault: Fault::Cut };
    for direction in [Direction::ToServer, Direction::ToClient] {
        // Further on there is only the large message's payload.
        for after in 0..200 {
            for fault in [Fault::Cut, flip_one_bit(after)] {
                assert!(exchange(&[first, Trap { direction, after, fault }]).path.dials().len() > 1);
            }
        }
    }
}

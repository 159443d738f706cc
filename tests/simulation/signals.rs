//! Urgent markers and progress where chance seldom puts them: at the edge of credit, and between fragments.

use crate::calls::tried;
use crate::pair::{MOMENT, Pair, SOURCE, Seen, WINDOW, send};
use taskwire::internals::network::{Direction, Fault};
use taskwire::{Delivery, Marker, TaskId};

const WIDE: usize = 16 * WINDOW;

/// Its client has room for a large message only if that has credit.
fn cramped() -> Pair {
    Pair::with(
        |client, _| client.guaranteed_buffer(WINDOW).budget(WINDOW),
        |server, _| server.guaranteed_window(WIDE).max_window(WIDE),
    )
}

#[test]
fn a_message_asks_again_for_the_credit_that_progress_has_taken() {
    for len in (WIDE - 300..WIDE - 5).step_by(49) {
        let mut pair = cramped();
        let mut channel = pair.open();
        let first = send(&mut channel, &[1; 400]);
        let large = vec![2; len];
        assert!(tried(channel.try_send(&large)).is_pending());
        pair.network.run_for(MOMENT);
        // That earns the credit for the message, with less to spare than progress costs.
        assert_eq!(pair.consume_for(MOMENT), [first]);
        channel.send_progress(7).unwrap();
        assert_eq!(pair.consume_for(MOMENT), [Seen::Progress(7)]);
        let is_sent = pair.network.run_until(10 * MOMENT, || tried(channel.try_send(&large)).is_ready());
        assert!(is_sent && pair.consume_for(MOMENT) == [Seen::Message(large)], "a message of {len} bytes is stuck");
    }
}

#[test]
fn an_urgent_marker_without_credit_does_not_starve_other_channels() {
    let (mut pair, stalled_task) = (cramped(), TaskId(8));
    let _unread = pair.server.register_queue(stalled_task).unwrap();
    let mut stalled = pair.client.channel(SOURCE, stalled_task).unwrap();
    let mut live = pair.open();
    stalled.try_send_urgent(&[0; Marker::MAX_SIZE]).unwrap();
    pair.network.run_for(MOMENT);
    send(&mut stalled, b"this leaves at once, and the next gathers");
    // It may overdraw the budget, since it has credit and so should leave whatever the consumer does.
    send(&mut stalled, &vec![0; WIDE / 2]);
    _ = stalled.try_send_urgent(&[0; Marker::MAX_SIZE]);
    pair.network.run_for(MOMENT);

    let sent = send(&mut live, &vec![1; WIDE / 2]);
    assert_eq!(pair.consume_for(MOMENT), [sent]);
}

#[test]
fn a_message_in_fragments_is_whole_in_one_view_wherever_an_urgent_marker_meets_it() {
    let large: Vec<u8> = (0..600_000).map(|at| (at % 251) as u8).collect();
    // Whether the sender's view has had it while it was on its way, and whether the receiver's has.
    let mut places = [false; 2];
    for (written, is_cut) in [0, 1, 3, 6].into_iter().flat_map(|step| [(step * 100_000, false), (step * 100_000, true)])
    {
        let mut pair = Pair::new();
        let mut channel = pair.open();
        let sent = send(&mut channel, &large);
        assert!(pair.network.run_until(MOMENT, || pair.path.written(Direction::ToServer) > written));
        let unsent = channel.try_send_urgent(b"barrier").unwrap();
        if is_cut {
            pair.strike(Direction::ToServer, Fault::Cut);
        }
        pair.network.run_for(5 * MOMENT);
        let Ok(Delivery::Urgent(urgent)) = pair.queue.try_recv() else { panic!("the marker is not first") };
        assert!(urgent.overtaken().iter().chain(unsent.iter()).eq([&large[..]]), "after {written} bytes");
        assert!(pair.consume_for(MOMENT) == [sent], "after {written} bytes");
        places[usize::from(unsent.is_empty())] |= written > 0;
    }
    assert_eq!(places, [true; 2]);
}

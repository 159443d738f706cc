//! Urgent markers and progress at the edge of a channel's credit, where chance seldom puts them.

use crate::calls::tried;
use crate::pair::{MOMENT, Pair, SOURCE, Seen, WINDOW, send};
use taskwire::{Marker, TaskId};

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

//! What streams leave behind, and what their waiting requests take.

use crate::Side;
use crate::support::{DEADLINE, KIB, MIB, loopback, wait_until};
use std::thread;
use std::time::Duration;
use taskwire::streams::{Request, Streams, StreamsConfig};

fn bind(side: &Side) -> Streams {
    side.meter.charge(|| Streams::bind(&side.context, loopback(), StreamsConfig::new())).unwrap()
}

#[test]
fn ten_thousand_requests_with_a_third_cancelled_leave_nothing() {
    let sides = [Side::new(), Side::new()];
    let [consumer, producer] = sides.each_ref().map(bind);
    let (serving, meter) = (producer.clone(), sides[1].meter);
    let server = thread::spawn(move || {
        meter.adopt_this_thread();
        while let Ok(Request { payload, senders, .. }) = serving.accept() {
            for mut sender in senders {
                _ = (0..3).try_for_each(|_| sender.send(&payload)).and_then(|()| sender.finish());
            }
        }
    });

    let query = async |number: u32| {
        let mut random = fastrand::Rng::with_seed(number.into());
        // How many of its eight deliveries it takes before it cancels.
        let patience = if number.is_multiple_of(3) { random.usize(..8) } else { 8 };
        let request = number.to_string().repeat(random.usize(..100));
        let mut receivers = consumer.open_async(producer.local_addr(), request.clone(), 2).await.unwrap();
        for step in 0..patience {
            let expected = (step < 6).then(|| request.clone().into());
            assert_eq!(receivers[step % 2].recv_async().await.unwrap(), expected);
        }
    };
    let kept_after = |numbers: std::ops::Range<u32>| {
        for first in numbers.step_by(25) {
            let queries = futures::future::join_all((first..first + 25).map(&query));
            sides[0].meter.charge(|| sides[0].context.block_on(DEADLINE, queries)).unwrap();
        }
        // All that stays is each side's queue for requests, and the two ends of the one channel to it.
        let count =
            |streams: &Streams| streams.stats().iter().map(|it| it.tasks.len() + it.channels.len()).sum::<usize>();
        wait_until("nothing is left", || [&consumer, &producer].map(count) == [2, 2]);
        sides.each_ref().map(|side| side.meter.live())
    };
    let (early, late) = (kept_after(0..1000), kept_after(1000..10_000));
    println!("from {early:?} to {late:?} bytes");
    // The buffer pool may still be filling up. Keeping 16 bytes for each stream would come to more.
    assert!((0..2).all(|side| late[side] < early[side] + 256 * KIB));
    producer.close(DEADLINE).unwrap();
    server.join().unwrap();
}

#[test]
fn large_requests_that_nobody_accepts_stay_within_one_channels_buffers() {
    let sides = [Side::new(), Side::new()];
    let [consumer, producer] = sides.each_ref().map(bind);
    let open = || consumer.open_async(producer.local_addr(), vec![0; 256 * KIB], 1);
    let queue = || sides[0].context.block_on(Duration::from_millis(500), open()).is_ok();
    sides[0].context.block_on(DEADLINE, open()).unwrap().unwrap();
    let queued = sides[0].meter.charge(|| (0..200).take_while(|_| queue()).count());
    let peaks = sides.each_ref().map(|side| side.meter.peak());
    assert!(queued < 50 && peaks.iter().all(|peak| *peak < 10 * MIB), "{queued} requests, {peaks:?} bytes");
}

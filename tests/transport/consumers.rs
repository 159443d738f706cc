//! The ways to wait for a delivery.

use crate::rig::*;
use crate::support::{DEADLINE, MIB, loopback, wait_until};
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};
use taskwire::{ContextConfig, Delivery, IConnection, LinkConfig, Outbound, RecvError, TaskId, TaskMessage};

#[test]
fn an_empty_queue_says_whether_it_is_empty_timed_out_or_closed() {
    let rig = Rig::new();
    let control = rig.server.control_queue();
    assert_eq!([rig.queue.try_recv().err(), control.try_recv().err()], [Some(RecvError::Empty); 2]);
    let timed = [rig.queue.recv_timeout(BRIEF).err(), control.recv_timeout(BRIEF).err()];
    assert_eq!(timed, [Some(RecvError::TimedOut); 2]);
    rig.client.close(DEADLINE).unwrap();
    assert_eq!(rig.queue.try_recv().err(), Some(RecvError::Empty), "a sender that leaves closes no queue");
    rig.server.close(DEADLINE).unwrap();
    assert_eq!([rig.queue.recv().err(), control.recv().err()], [Some(RecvError::Closed); 2]);
}

#[test]
fn several_consumer_threads_get_each_message_once_and_all_see_the_close() {
    const COUNT: u32 = 20_000;
    let rig = Rig::cramped();
    let seen = Mutex::new(Vec::new());
    let consume = || {
        let mut latest = BTreeMap::new();
        loop {
            match rig.queue.recv_timeout(DEADLINE) {
                Ok(Delivery::Batch(batch)) => {
                    let numbers = batch.iter().map(|payload| u32::from_le_bytes(payload.try_into().unwrap()));
                    let in_order = |&number: &u32| assert!(latest.insert(batch.source(), number) < Some(number));
                    seen.lock().unwrap().extend(numbers.inspect(in_order));
                }
                Ok(other) => assert_end(other),
                Err(error) => return assert_eq!(error, RecvError::Closed),
            }
        }
    };
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(consume));
        for number in 0..COUNT {
            let message = TaskMessage::new(TaskId(number % 3), TARGET, number.to_le_bytes().to_vec());
            rig.client.send_timeout(message, DEADLINE).unwrap();
        }
        rig.client.close(DEADLINE).unwrap();
        rig.server.close(DEADLINE).unwrap();
    });
    let mut seen = seen.into_inner().unwrap();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..COUNT));
}

#[test]
fn a_thread_that_times_out_or_leaves_takes_no_wake_up_from_those_that_stay() {
    const BURST: u32 = 3;
    let rig = Rig::new();
    let (control, (taken, is_taken)) = (rig.server.control_queue(), mpsc::channel());
    let receive = |is_control: bool, timeout| match is_control {
        true => control.recv_timeout(timeout).map(|_| taken.send(()).unwrap()),
        false => rig.queue.recv_timeout(timeout).map(|_| taken.send(()).unwrap()),
    };
    let mut random = fastrand::Rng::with_seed(1);
    for (round, is_control) in (0..200).zip([false, true].into_iter().cycle()) {
        thread::scope(|scope| {
            // Each takes one delivery at most, so there is always one left to wake.
            let stay = |_| scope.spawn(|| while receive(is_control, DEADLINE) == Err(RecvError::TimedOut) {});
            let staying: Vec<_> = (0..BURST).map(stay).collect();
            let timeouts = [(); 3].map(|()| Duration::from_micros(random.u64(..500)));
            let leaving = timeouts.map(|timeout| scope.spawn(move || receive(is_control, timeout).is_ok()));
            let mut sources = (2 * BURST * round..).map(TaskId);
            let mut send = || {
                let new = if is_control { TaskMessage::control } else { TaskMessage::new };
                rig.client.send(new(sources.next().unwrap(), TARGET, "work")).unwrap();
            };
            (0..BURST).for_each(|_| send());
            let took = leaving.into_iter().map(|it| it.join().unwrap()).filter(|took| *took).count();
            (0..took).for_each(|_| send());
            for _ in 0..staying.len() + took {
                is_taken.recv_timeout(DEADLINE / 2).expect("a thread sleeps beside a delivery");
            }
        });
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_message_wakes_one_of_the_threads_that_wait() {
    const THREADS: u64 = 64;
    const MESSAGES: u64 = 200;
    fn sleeps_of_this_thread() -> u64 {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok()).unwrap()
    }
    let rig = Rig::new();
    let (taken, is_taken) = mpsc::channel();
    let consume = || {
        while rig.queue.recv_timeout(DEADLINE).is_ok() {
            taken.send(()).unwrap();
        }
        sleeps_of_this_thread()
    };
    let sleeps: u64 = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(consume)).collect();
        let mut flow = rig.flow(1, 10);
        for _ in 0..MESSAGES {
            flow.deposit(1);
            is_taken.recv_timeout(DEADLINE).unwrap();
        }
        rig.server.close(DEADLINE).unwrap();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(sleeps < MESSAGES * THREADS / 6, "the threads went to sleep {sleeps} times");
}

#[test]
fn recv_async_keeps_up_with_a_sender_and_ends_with_the_server() {
    fn sendable<F: Future + Send>(future: F) -> F {
        future
    }
    let rig = Rig::cramped();
    let mut tally = Tally::new(100);
    thread::scope(|scope| {
        scope.spawn(|| {
            rig.flow(1, 100).deposit(3000);
            rig.server.close(DEADLINE).unwrap();
        });
        block_on(sendable(async {
            while let Ok(delivery) = rig.queue.recv_async().await {
                if let Delivery::Batch(batch) = delivery {
                    tally.check(&batch);
                }
            }
            assert_eq!(rig.server.control_queue().recv_async().await, Err(RecvError::Closed));
        }));
    });
    assert_eq!(tally.total(), 3000);
}

#[test]
fn a_cancelled_receive_takes_neither_the_message_nor_anothers_wake_up() {
    let rig = Rig::new();
    let alarms = [(); 2].map(|()| Arc::new(Alarm::default()));
    let wakers = alarms.clone().map(Waker::from);
    {
        let cancelled = pin!(rig.queue.recv_async());
        let mut context = Context::from_waker(&wakers[0]);
        assert!(cancelled.poll(&mut context).is_pending());
        assert!(rig.queue.poll_recv(&mut Context::from_waker(&wakers[1])).is_pending());
        rig.client.send(numbered(SOURCE, TARGET, 0, 10)).unwrap();
        alarms[0].wait();
    }
    alarms[1].wait();
    let polled = rig.queue.poll_recv(&mut Context::from_waker(&wakers[1]));
    assert!(matches!(polled, Poll::Ready(Ok(Delivery::Batch(batch))) if batch.len() == 1));
}

#[test]
fn dropping_a_marker_wakes_a_waiting_consumer() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    flow.channel.send_marker(b"barrier").unwrap();
    flow.deposit(1);
    let marker = as_marker(block_on(rig.queue.recv_async()).unwrap());
    let alarm = Arc::new(Alarm::default());
    assert!(rig.queue.poll_recv(&mut Context::from_waker(&alarm.clone().into())).is_pending());
    drop(marker);
    alarm.wait();
    drain(&rig.queue, &[flow]);
}

#[test]
fn a_closed_servers_queue_stays_open_for_what_a_marker_holds_back() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    flow.channel.send_marker(b"barrier").unwrap();
    flow.send(5);
    flow.channel.finish().unwrap();
    rig.client.close(DEADLINE).unwrap();
    let marker = as_marker(rig.queue.recv().unwrap());
    rig.server.close(DEADLINE).unwrap();
    assert_eq!(rig.queue.try_recv().err(), Some(RecvError::Empty));
    drop(marker);
    Tally::new(10).take_to_end(&rig.queue, 1);
    assert_eq!(rig.queue.try_recv().err(), Some(RecvError::Closed));
}

#[test]
fn a_thread_that_still_waits_gets_a_large_message_although_the_budget_is_spent() {
    // With one I/O thread, handing its loop on would wake the sleeper.
    let context = taskwire::Context::new_with(ContextConfig::new().io_threads(2)).unwrap();
    let config = fixed_window(SMALLEST).link(LinkConfig::new().max_message_size(MIB));
    let server = context.bind_with(loopback(), config).unwrap();
    let [_stalled, queue] = [TaskId(0), TARGET].map(|task| server.register_queue(task).unwrap());
    let client = context.connect_async(server.local_addr()).unwrap();
    client.send(TaskMessage::new(SOURCE, TaskId(0), vec![0; MIB])).unwrap();
    client.flush(DEADLINE).unwrap();
    let (done, received) = mpsc::channel();
    for _ in 0..2 {
        let (queue, done) = (queue.clone(), done.clone());
        thread::spawn(move || done.send(queue.recv_timeout(2 * DEADLINE)));
    }
    let started = Instant::now();
    wait_until("both have had time to fall asleep", || started.elapsed() > BRIEF);
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    for len in [1, MIB] {
        channel.send(&vec![0; len]).unwrap();
        assert!(matches!(received.recv_timeout(DEADLINE).unwrap(), Ok(Delivery::Batch(_))));
    }
}

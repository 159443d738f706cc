//! Every order of a query's five events, with seeded gaps, endings, deaths and network faults.
//!
//! An event that comes before its time takes effect as soon as it can: an early `Cancel` drops the future that opens, and
//! an early `End` ends the streams when they are accepted.

use crate::in_use;
use crate::support::payload;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, Shared, join, join3, select};
use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;
use taskwire::streams::{Error, Receiver, Sender, Streams, StreamsConfig};
use taskwire::testing::{Clock, Network};
use taskwire::{LostReason, QueueConfig};

const LATENCY: Duration = Duration::from_millis(10);
const HOUR: Duration = Duration::from_secs(3600);
const PRODUCER: &str = "producer:7000";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Open,
    Accept,
    Cancel,
    End,
    Death,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Finish,
    Fail,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    Kill,
    Restart,
    PowerOff,
    Close,
    Partition,
}

#[derive(Debug)]
struct Plan {
    seed: u64,
    order: Vec<Event>,
    ending: Ending,
    /// And whether it strikes the producer.
    death: Option<(Death, bool)>,
    has_faults: bool,
    lengths: Vec<usize>,
}

type Gate = Shared<oneshot::Receiver<()>>;

struct World {
    plan: Plan,
    clock: Clock,
    gates: [Gate; 5],
    /// When the consumer dropped the idle stream, and when the producer accepted it.
    both_happened: RefCell<Duration>,
    /// What the producer's tasks for the idle stream have yet to hear of.
    idle_senders: RefCell<usize>,
}

impl World {
    async fn after(&self, event: Event) {
        _ = self.gates[event as usize].clone().await;
    }

    fn check_loss(&self, error: &Error) {
        let is_due = matches!(error, Error::Lost { .. } | Error::Local(taskwire::Error::Closed));
        assert!(is_due && self.plan.death.is_some(), "{error:?}");
    }

    /// Whatever comes is right, and a stream that has not ended as its producer meant has a death to blame.
    async fn read(&self, mut receiver: Receiver, stream: u32, ending: Ending) {
        let mut count = 0;
        let outcome = loop {
            match receiver.recv_async().await {
                Ok(Some(message)) => assert_eq!(message, payload(stream, count as u64, self.plan.lengths[count])),
                outcome => break outcome,
            }
            count += 1;
        };
        match (outcome, ending) {
            (Ok(_), Ending::Finish) | (Err(Error::Lost { reason: LostReason::Abandoned, .. }), Ending::Drop) => {}
            (Err(Error::Failed(error)), Ending::Fail) => assert_eq!(error, payload(stream, 99, 20_000)),
            (outcome, _) => return self.check_loss(&outcome.unwrap_err()),
        }
        assert_eq!(count, self.plan.lengths.len());
    }

    async fn write(&self, mut sender: Sender, stream: u32, ending: Option<Ending>) -> Result<(), Error> {
        for (index, len) in (0..).zip(&self.plan.lengths) {
            sender.send_async(&payload(stream, index, *len)).await?;
        }
        let Some(ending) = ending else { return sender.finish() };
        self.after(Event::End).await;
        match ending {
            Ending::Finish => sender.finish(),
            Ending::Fail => sender.fail_async(&payload(stream, 99, 20_000)).await,
            Ending::Drop => Ok(()),
        }
    }

    /// Stream 0 is both cancelled and ended, 1 is only ended, and 2 is only cancelled.
    async fn query(&self, streams: &Streams) {
        self.after(Event::Open).await;
        let receivers =
            match select(pin!(streams.open_async(PRODUCER, "query", 3)), pin!(self.after(Event::Cancel))).await {
                Either::Left((Ok(receivers), _)) => receivers,
                Either::Left((Err(error), _)) => return self.check_loss(&error),
                Either::Right(_) => return,
            };
        let [raced, ended, idle] = receivers.try_into().unwrap();
        let cancelled = async {
            select(pin!(self.read(raced, 0, self.plan.ending)), pin!(self.after(Event::Cancel))).await;
        };
        let dropped = async {
            self.after(Event::Cancel).await;
            self.both_happened.replace(self.clock.elapsed());
            drop(idle);
        };
        join3(cancelled, dropped, self.read(ended, 1, self.plan.ending)).await;
    }

    /// Shares both sessions with the query, and must not notice it.
    async fn bystander(&self, streams: &Streams, start: Event) {
        self.after(start).await;
        match streams.open_async(PRODUCER, "bystander", 1).await {
            Ok(mut receivers) => self.read(receivers.remove(0), 7, Ending::Finish).await,
            Err(error) => self.check_loss(&error),
        }
    }

    async fn answer(&self, mut senders: Vec<Sender>) {
        if senders.len() == 1 {
            return self.write(senders.remove(0), 7, None).await.unwrap_or_else(|error| self.check_loss(&error));
        }
        let [raced, ended, idle] = senders.try_into().unwrap();
        self.both_happened.replace(self.clock.elapsed());
        self.idle_senders.replace_with(|count| *count + 1);
        let ending = Some(self.plan.ending);
        let (raced, ended, ()) = join3(self.write(raced, 0, ending), self.write(ended, 1, ending), async {
            match idle.wait_closed_async().await.unwrap_err() {
                Error::Cancelled if !self.plan.has_faults && self.plan.death.is_none() => {
                    // The first answer to a consumer also needs a connection, a session and a place.
                    let took = self.clock.elapsed() - *self.both_happened.borrow();
                    assert!(took <= 9 * LATENCY, "{took:?}");
                }
                Error::Cancelled => {}
                error => self.check_loss(&error),
            }
        })
        .await;
        let errors = raced.err().filter(|error| !matches!(error, Error::Cancelled)).into_iter().chain(ended.err());
        // A consumer that has lost its producer drops the streams.
        errors.for_each(|error| assert!(self.plan.death.is_some(), "{error:?}"));
        self.idle_senders.replace_with(|count| *count - 1);
    }

    async fn serve(self: Rc<Self>, streams: Streams) {
        use futures::StreamExt;
        self.after(Event::Accept).await;
        let requests = futures::stream::unfold((), async |()| Some((streams.accept_async().await.ok()?, ())));
        requests.for_each_concurrent(None, |request| self.answer(request.senders)).await;
    }
}

fn run(plan: Plan, random: &mut fastrand::Rng) {
    println!("{plan:?}");
    let mut network = Network::new(plan.seed);
    let hosts = [network.host("consumer"), network.host("producer")];
    network.set_latency(hosts[0], hosts[1], LATENCY);
    network.set_random_faults(plan.has_faults.then_some(Duration::from_millis(300)));
    let bind = |network: &mut Network, side: usize| {
        Streams::bind(&network.context(hosts[side]), "0.0.0.0:7000", StreamsConfig::new()).unwrap()
    };
    let mut sides = [0, 1].map(|side| Some(bind(&mut network, side)));

    let mut openers = Vec::new();
    let gates = [(); 5].map(|()| {
        let (opener, gate) = oneshot::channel();
        openers.push(Some(opener));
        gate.shared()
    });
    let (both_happened, idle_senders) = Default::default();
    let world = Rc::new(World { plan, clock: network.clock(), gates, both_happened, idle_senders });
    let (streams, start, shared) = (sides[0].clone().unwrap(), world.plan.order[random.usize(..5)], world.clone());
    let consumer =
        network.spawn(hosts[0], async move { join(shared.query(&streams), shared.bystander(&streams, start)).await });
    network.spawn(hosts[1], world.clone().serve(sides[1].clone().unwrap()));

    let mut is_running = [true; 2];
    for &event in &world.plan.order {
        openers[event as usize] = None;
        if let (Event::Death, Some((death, is_producer))) = (event, world.plan.death) {
            let side = usize::from(is_producer);
            match death {
                Death::Kill | Death::Restart => network.kill(hosts[side]),
                Death::PowerOff => network.power_off(hosts[side]),
                Death::Partition => network.partition(hosts[0], hosts[1]),
                Death::Close => {
                    let streams = sides[side].clone().unwrap();
                    network.spawn(hosts[side], async move { streams.close_async().await });
                }
            }
            if !matches!(death, Death::Close | Death::Partition) {
                (is_running[side], sides[side]) = (false, None);
            }
            if death == Death::Restart {
                let successor = bind(&mut network, side);
                network.spawn(hosts[side], world.clone().serve(successor.clone()));
                sides[side] = Some(successor);
            }
        }
        network.run_for(LATENCY * [0, 0, 1, 2, 3, 5, 8, 30][random.usize(..8)] + LATENCY / random.u32(2..100));
    }

    let is_over = || {
        let has_heard = !is_running[1] || *world.idle_senders.borrow() == 0;
        let is_tidy = sides.iter().flatten().all(|streams| in_use(streams) == 0);
        (!is_running[0] || consumer.is_finished()) && has_heard && is_tidy
    };
    network.run_until(HOUR, is_over).expect("something is left, or somebody waits for what cannot come");
    for streams in sides.iter().rev().flatten() {
        let closed = network.block_on(HOUR, streams.close_async()).unwrap();
        closed.unwrap_or_else(|error| world.check_loss(&error));
    }
}

fn orders(events: &[Event]) -> Vec<Vec<Event>> {
    let mut orders = vec![Vec::new()];
    for &event in events {
        let insert = |order: Vec<_>| (0..=order.len()).map(move |at| [&order[..at], &[event], &order[at..]].concat());
        orders = orders.into_iter().flat_map(insert).collect();
    }
    orders
}

#[test]
fn every_order_of_open_accept_cancel_end_and_death_ends_well() {
    use self::Death::*;
    use Event::{Accept, Cancel, End, Open};
    for seed in 0..std::env::var("TASKWIRE_SEEDS").map_or(2, |count| count.parse().unwrap()) {
        let random = &mut fastrand::Rng::with_seed(seed);
        for order in orders(&[Open, Accept, Cancel, End, Event::Death]) {
            let death = ([Kill, Restart, PowerOff, Close, Partition][random.usize(..5)], random.bool());
            for death in [None, Some(death)] {
                let ending = [Ending::Finish, Ending::Fail, Ending::Drop][random.usize(..3)];
                let lengths = (0..random.usize(..5)).map(|_| [0, 100, 5000, 70_000][random.usize(..4)]).collect();
                let (seed, has_faults) = (random.u64(..), random.u8(..4) == 0);
                run(Plan { seed, order: order.clone(), ending, death, has_faults, lengths }, random);
            }
        }
    }
}

#[test]
fn a_cancellation_takes_at_most_a_round_trip() {
    let mut network = Network::new(1);
    let hosts = [network.host("consumer"), network.host("producer")];
    network.set_latency(hosts[0], hosts[1], LATENCY);
    let [consumer, producer] =
        hosts.map(|host| Streams::bind(&network.context(host), "0.0.0.0:7000", StreamsConfig::new()).unwrap());
    let mut receivers = network.block_on(HOUR, consumer.open_async(PRODUCER, "", 1)).unwrap().unwrap();
    let request = network.block_on(HOUR, producer.accept_async()).unwrap().unwrap();
    network.run_for(100 * LATENCY);
    receivers.clear();
    let heard = network.block_on(2 * LATENCY, request.senders[0].wait_closed_async());
    assert!(matches!(heard, Ok(Err(Error::Cancelled))));
}

#[test]
fn a_close_fails_exactly_the_requests_that_it_has_not_accepted() {
    let mut network = Network::new(1);
    let hosts = [network.host("consumer"), network.host("producer")];
    network.set_latency(hosts[0], hosts[1], LATENCY);
    let config = StreamsConfig::new().queue(QueueConfig::new().capacity(64 << 10));
    let [consumer, producer] =
        hosts.map(|host| Streams::bind(&network.context(host), "0.0.0.0:7000", config.clone()).unwrap());
    let mut open = || network.block_on(HOUR, consumer.open_async(PRODUCER, "", 1)).unwrap().unwrap().remove(0);
    let [mut stalled, mut answered, mut waiting] = [(); 3].map(|()| open());
    let mut accept = || network.block_on(HOUR, producer.accept_async()).unwrap().unwrap().senders.remove(0);
    let [mut long, short] = [(); 2].map(|()| accept());
    // The refusal overtakes both answers, which have yet to get a connection.
    (0..1000).for_each(|_| long.send_async(&[0; 1000]).now_or_never().unwrap().unwrap());
    long.finish().and(short.finish()).unwrap();
    drop(producer);

    let ending = network.block_on(100 * LATENCY, waiting.recv_async()).unwrap();
    assert!(matches!(ending, Err(Error::Lost { reason: LostReason::ServerClosed, .. })), "{ending:?}");
    assert!(matches!(network.block_on(HOUR, answered.recv_async()).unwrap(), Ok(None)));
    assert_eq!(std::iter::from_fn(|| network.block_on(HOUR, stalled.recv_async()).unwrap().unwrap()).count(), 1000);
}

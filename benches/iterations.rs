//! An iterative job: three workers of two threads exchange a few small messages, all to all, round after round.
//!
//! `cargo bench --bench iterations`. Each thread waits on a channel of the engine's own, so taskwire never sees it wait.

mod support;

use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};
use support::links::bind;
use support::{interleave, is_selected};
use taskwire::{Channel, Context, Delivery, TaskId};

const WORKERS: usize = 3;
const THREADS: usize = 2 * WORKERS;
/// What one thread sends to another in a round.
const MESSAGES: usize = 2;
const LEN: usize = 64;
const ROUNDS: usize = 4000;

/// Its first two bytes are the thread that it is for, and whether its round is odd.
type Message = [u8; LEN];
/// Sends one round's messages, which come grouped by the worker that they are for.
type Output = Box<dyn FnMut(&[Message]) + Send>;

fn worker_of(thread: usize) -> usize {
    thread * WORKERS / THREADS
}

fn deliver(message: &[u8], inboxes: &[Sender<u8>]) {
    _ = inboxes[usize::from(message[0])].send(message[1]);
}

/// Returns the rounds per second.
fn run(outputs: Vec<Output>, inboxes: Vec<Receiver<u8>>) -> f64 {
    let started = Instant::now();
    thread::scope(|scope| {
        for (own, (mut output, inbox)) in outputs.into_iter().zip(inboxes).enumerate() {
            let remote = (0..THREADS).filter(|&other| worker_of(other) != worker_of(own));
            let mut messages: Vec<Message> = remote.flat_map(|other| [[other as u8; LEN]; MESSAGES]).collect();
            scope.spawn(move || {
                // Another thread is at most one round ahead.
                let mut arrived = [0; 2];
                for parity in (0..ROUNDS).map(|round| round % 2) {
                    messages.iter_mut().for_each(|message| message[1] = parity as u8);
                    output(&messages);
                    while arrived[parity] < messages.len() {
                        arrived[usize::from(inbox.recv().unwrap())] += 1;
                    }
                    arrived[parity] -= messages.len();
                }
            });
        }
    });
    ROUNDS as f64 / started.elapsed().as_secs_f64()
}

/// A socket from each worker to each other, with a thread that reads it. One write takes `per_write` messages.
fn bare(per_write: usize) -> f64 {
    let (senders, inboxes): (Vec<_>, _) = (0..THREADS).map(|_| mpsc::channel()).unzip();
    let connect = |_| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_nodelay(true).unwrap();
        let (mut input, senders, mut message) =
            (BufReader::new(listener.accept().unwrap().0), senders.clone(), [0; LEN]);
        thread::spawn(move || {
            while input.read_exact(&mut message).is_ok() {
                deliver(&message, &senders);
            }
        });
        Mutex::new(socket)
    };
    let sockets: Arc<[_]> = (0..WORKERS * WORKERS).map(connect).collect();
    let output = |own: usize| -> Output {
        let sockets = sockets.clone();
        Box::new(move |messages| {
            for batch in messages.chunks(per_write) {
                let socket = &sockets[worker_of(own) * WORKERS + worker_of(batch[0][0].into())];
                socket.lock().unwrap().write_all(batch.as_flattened()).unwrap();
            }
        })
    };
    run((0..THREADS).map(output).collect(), inboxes)
}

/// A context for each worker, with one queue and a thread that reads it.
fn taskwire() -> f64 {
    let (senders, inboxes): (Vec<_>, _) = (0..THREADS).map(|_| mpsc::channel()).unzip();
    let contexts = [(); WORKERS].map(|()| Context::new().unwrap());
    let servers = contexts.each_ref().map(bind);
    for server in &servers {
        let (queue, senders) = (server.register_queue(TaskId(0)).unwrap(), senders.clone());
        thread::spawn(move || {
            while let Ok(delivery) = queue.recv() {
                if let Delivery::Batch(batch) = delivery {
                    batch.iter().for_each(|message| deliver(message, &senders));
                }
            }
        });
    }
    let connect = |context: &Context| servers.each_ref().map(|it| context.connect_async(it.local_addr()).unwrap());
    let clients = contexts.each_ref().map(connect);
    let output = |own: usize| -> Output {
        let open = |worker: usize| clients[worker_of(own)][worker].channel(TaskId(own as u32), TaskId(0)).unwrap();
        let mut channels: Vec<Channel> = (0..WORKERS).map(open).collect();
        Box::new(move |messages| {
            messages.iter().for_each(|message| channels[worker_of(message[0].into())].send(message).unwrap());
        })
    };
    let rate = run((0..THREADS).map(output).collect(), inboxes);
    contexts.iter().for_each(|context| _ = context.shutdown(Duration::from_secs(10)));
    rate
}

fn main() {
    if is_selected("iterations") {
        let per_worker = MESSAGES * THREADS / WORKERS;
        let [ours, each, batched] = interleave(|| [taskwire(), bare(1), bare(per_worker)]);
        println!("rounds per second\n  taskwire\t{ours}");
        for (name, bare) in [("a write for each message", each), ("a write for each worker", batched)] {
            println!("  bare sockets, {name}\t{bare}, of which taskwire has {:.2}", ours.median() / bare.median());
        }
    }
}

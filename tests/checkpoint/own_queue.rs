//! A thread that sends to the queue of its own aligner, which a target delay must not stop.

use crate::support::{DEADLINE, serve};
use futures::FutureExt;
use std::time::Duration;
use taskwire::checkpoint::{Aligner, AlignerConfig, Event};
use taskwire::mesh::{Mesh, MeshConfig};
use taskwire::{
    AsyncClient, Channel, Context, IConnection, Outbound, QueueConfig, Server, ServerConfig, TaskId, TaskMessage,
};

const SOURCE: TaskId = TaskId(1);
const TARGET: TaskId = TaskId(7);
const SHORT: Duration = Duration::from_millis(20);

fn elsewhere<T: Send>(call: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(call).join().unwrap())
}

fn clients(context: &Context, server: &Server) -> [AsyncClient; 2] {
    [server.local_client(), context.connect_async(server.local_addr()).unwrap()]
}

fn aligner_of(server: &Server, config: QueueConfig) -> Aligner {
    let mut aligner = Aligner::new(AlignerConfig::new());
    aligner.add_queue(&server.register_queue_with(TARGET, config).unwrap(), [SOURCE]);
    aligner
}

fn timed() -> QueueConfig {
    QueueConfig::new().target_delay(Duration::from_millis(100))
}

/// A channel that has heard of its queue's terms.
fn open(client: &AsyncClient) -> Channel {
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    channel.send_progress(0).unwrap();
    elsewhere(|| channel.flush(DEADLINE)).unwrap();
    channel
}

fn take(aligner: &mut Aligner, mut count: usize) {
    while count > 0 {
        if let Event::Batch(batch) = aligner.recv_timeout(DEADLINE).unwrap() {
            count -= batch.len();
        }
    }
}

/// How many messages of 100 B it takes before a blocking send times out. A target leaves room for one on each side.
fn room(channel: &mut Channel) -> usize {
    (0..100_000).take_while(|_| channel.send_timeout(&[0; 100], SHORT).is_ok()).count()
}

#[test]
fn a_few_messages_fit_before_the_first_receive() {
    for path in 0..2 {
        let (context, server) = serve(ServerConfig::new());
        let mut aligner = aligner_of(&server, timed());
        let mut channel = open(&clients(&context, &server)[path]);
        (0..10).for_each(|_| channel.send_timeout(b"record", DEADLINE).unwrap());
        let more = room(&mut channel);
        assert!(more < 10, "{more}");
        take(&mut aligner, 10 + more);
    }
}

#[test]
fn bursts_and_flushes_take_turns_with_receives() {
    for (path, config) in [(0, QueueConfig::new()), (1, QueueConfig::new()), (0, timed()), (1, timed())] {
        let (context, server) = serve(ServerConfig::new());
        // The aligner is set up elsewhere, and is then this thread's by receiving.
        let mut aligner = elsewhere(|| aligner_of(&server, config));
        assert!(aligner.try_recv().is_err());
        let client = &clients(&context, &server)[path];
        let mut channel = open(client);
        for (round, count) in [1000, 2, 5000, 10, 10_000, 20_000].into_iter().enumerate() {
            (0..count).for_each(|_| channel.send_timeout(&[0; 100], DEADLINE).unwrap());
            match round % 3 {
                0 => {}
                1 => channel.flush(DEADLINE).unwrap(),
                _ => client.flush(DEADLINE).unwrap(),
            }
            take(&mut aligner, count);
        }
    }
}

#[test]
fn futures_under_block_on_are_not_held_back_either() {
    let (context, server) = serve(ServerConfig::new());
    let mut aligner = aligner_of(&server, QueueConfig::new());
    assert!(aligner.try_recv().is_err());
    let client = server.local_client();
    let mut channel = open(&client);
    for (round, count) in [1000, 5000, 20_000].into_iter().enumerate() {
        let burst = async {
            for _ in 0..count {
                channel.send_async(&[0; 100]).await.unwrap();
            }
            if round == 1 { channel.flush_async().await } else { client.flush_async().await }
        };
        context.block_on(DEADLINE, burst).unwrap().unwrap();
        take(&mut aligner, count);
    }

    // On another executor, the consumer may be a task beside the sender.
    let (_context, server) = serve(ServerConfig::new());
    let mut aligner = aligner_of(&server, QueueConfig::new());
    assert!(aligner.try_recv().is_err());
    let mut channel = open(&server.local_client());
    assert!((0..1000).map_while(|_| channel.send_async(&[0; 100]).now_or_never()).count() <= 2);
}

#[test]
fn the_target_holds_for_a_future_that_runs_beside_the_consumer() {
    let (context, server) = serve(ServerConfig::new());
    let mut aligner = aligner_of(&server, timed());
    let (mut channel, mut sent) = (open(&server.local_client()), 0);
    let stalled_consumer = async {
        aligner.recv_async().await.unwrap();
        std::future::pending::<()>().await;
    };
    let source = async {
        while sent < 1000 {
            channel.send_async(&[0; 100]).await.unwrap();
            sent += 1;
        }
    };
    context.block_on(5 * SHORT, futures::future::join(stalled_consumer, source)).unwrap_err();
    assert!(sent < 10, "{sent}");
}

#[test]
fn the_target_holds_for_a_thread_that_has_given_its_aligner_away() {
    let (_context, server) = serve(ServerConfig::new());
    let mut aligner = aligner_of(&server, timed());
    assert!(elsewhere(|| aligner.try_recv().is_err()));
    assert!(room(&mut open(&server.local_client())) <= 2);
}

#[test]
fn waiting_for_another_servers_task_of_the_same_id_lifts_nothing() {
    let [(_near, own), (_far, other)] = [(); 2].map(|()| serve(ServerConfig::new()));
    let (mut aligner, _stalled) = (aligner_of(&own, timed()), other.register_queue_with(TARGET, timed()).unwrap());
    assert!(aligner.try_recv().is_err());
    let mut input = open(&own.local_client());
    assert!(room(&mut open(&other.local_client())) <= 2);
    assert!(elsewhere(|| room(&mut input)) <= 2);
}

#[test]
fn a_close_delivers_a_channel_that_the_server_has_yet_to_hear_of() {
    let (context, server) = serve(ServerConfig::new());
    let mut aligner = aligner_of(&server, QueueConfig::new());
    assert!(aligner.try_recv().is_err());
    let client = context.connect_async(server.local_addr()).unwrap();
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    let count = (0..10).take_while(|_| channel.try_send(&[0; 100]).is_ok()).count();
    channel.finish().unwrap();
    client.close(DEADLINE).unwrap();
    take(&mut aligner, count);
}

#[test]
fn the_close_of_a_mesh_delivers_to_the_closing_thread() {
    let mesh = Mesh::bind(&Context::new().unwrap(), "a", [("a", "127.0.0.1:0")], MeshConfig::new()).unwrap();
    let mut aligner = aligner_of(mesh.server(), QueueConfig::new());
    assert!(aligner.try_recv().is_err());
    let mut channel = open(&mesh.client("a").unwrap());
    let count = elsewhere(|| room(&mut channel));
    channel.finish().unwrap();
    mesh.close(DEADLINE).unwrap();
    take(&mut aligner, count);
}

#[test]
fn a_confirmed_batch_for_another_task_lifts_nothing() {
    let (context, server) = serve(ServerConfig::new());
    let (mut aligner, _next) = (aligner_of(&server, timed()), server.register_queue(TaskId(8)).unwrap());
    assert!(aligner.try_recv().is_err());
    let client = context.connect(server.local_addr()).unwrap();
    let feed = |timeout| client.send_timeout(TaskMessage::new(SOURCE, TARGET, vec![0; 100]), timeout).is_ok();
    assert!(elsewhere(|| feed(DEADLINE)));
    for _ in 0..20 {
        let control = TaskMessage::control(TARGET, TARGET, "order");
        client.send_batch(vec![TaskMessage::new(TARGET, TaskId(8), "result"), control]).unwrap();
    }
    assert!(elsewhere(|| (0..10).take_while(|_| feed(SHORT)).count()) <= 1);
}

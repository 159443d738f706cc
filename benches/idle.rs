//! The CPU time that 1,000 idle connections cost a process that holds both of their ends. It needs Linux and over
//! 2,000 descriptors.

use std::error::Error;
use std::time::{Duration, Instant};
use taskwire::{Context, IConnection, LinkConfig, Outbound, ServerConfig, TaskId, TaskMessage};

const CONNECTIONS: u32 = 1000;
/// A whole number of default heartbeat intervals.
const MEASURED: Duration = Duration::from_secs(12);

fn cpu_time() -> Result<Duration, Box<dyn Error>> {
    let mut nanoseconds = 0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let counters = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += counters.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanoseconds))
}

fn main() -> Result<(), Box<dyn Error>> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let (receiving, sending) = (Context::new()?, Context::new()?);
    let server =
        receiving.bind_with("127.0.0.1:0", ServerConfig::new().link(LinkConfig::new().shared_memory(false)))?;
    let queue = server.register_queue(TaskId(0))?;
    let mut clients = Vec::new();
    for source in 0..CONNECTIONS {
        let client = sending.connect(server.local_addr())?;
        client.send(TaskMessage::new(TaskId(source), queue.task(), "hello"))?;
        queue.recv()?;
        clients.push(client);
        // Spreads the heartbeats over their interval. In step they would share wake-ups, and cost less.
        std::thread::sleep(Duration::from_millis(3));
    }

    let (started, before) = (Instant::now(), cpu_time()?);
    std::thread::sleep(MEASURED);
    let share = (cpu_time()? - before).as_secs_f64() / started.elapsed().as_secs_f64();
    let stats = server.stats();
    assert_eq!((stats.connections, stats.resumes), (CONNECTIONS.into(), 0), "connections were lost meanwhile");
    println!("{CONNECTIONS} idle connections, both ends: {:.2}% of a core", 100.0 * share);
    Ok(sending.shutdown(MEASURED)?)
}

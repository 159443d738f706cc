#![doc = include_str!("../README.md")]

mod blame;
mod duplex;
mod error;
mod port;
mod rendezvous;
mod settings;
mod shape;

pub use error::Error;
pub use settings::Settings;
pub use taskwire;

use port::{Listening, Port};
use settings::Listener;
use shape::Shape;
use std::sync::Arc;
use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::{AllocatorBuilder, WorkerGuards};
use timely::worker::Worker;
use timely::{CommunicationConfig, Config};

/// Runs `logic` on each of this process's workers, as [`timely::execute()`] does, with taskwire between the processes.
///
/// It returns once all processes have met and agree on their number and their threads. They may start in any order.
/// A configuration of one process is passed on to timely, and opens no socket.
///
/// Join or drop the guards before the process exits: that waits until every peer holds all that was sent to it.
///
/// If a peer is lost later, timely's threads panic with `timely communication error`, as they do on TCP, and so does
/// joining the guards. The message names the process that the failure began with, and the reason.
pub fn execute<T, F>(config: Config, logic: F) -> Result<WorkerGuards<T>, Error>
where
    T: Send + 'static,
    F: Fn(&mut Worker) -> T + Send + Sync + 'static,
{
    execute_with(config, Settings::default(), logic)
}

/// Like [`execute`], with the configuration in timely's own arguments: `-w`, `-n`, `-p`, `-h` and the rest.
#[cfg(feature = "getopts")]
pub fn execute_from_args<I, T, F>(args: I, logic: F) -> Result<WorkerGuards<T>, Error>
where
    I: Iterator<Item = String>,
    T: Send + 'static,
    F: Fn(&mut Worker) -> T + Send + Sync + 'static,
{
    let config = Config::from_args(args).map_err(|problem| {
        // The host file is all that timely reads, and it passes the system's words on without saying so.
        let is_unreadable = problem.contains("(os error ") || problem.contains("valid UTF-8");
        Error::Config(if is_unreadable { format!("cannot read the host file: {problem}") } else { problem })
    });
    execute(config?, logic)
}

/// Like [`execute`], with the given settings.
pub fn execute_with<T, F>(config: Config, settings: Settings, logic: F) -> Result<WorkerGuards<T>, Error>
where
    T: Send + 'static,
    F: Fn(&mut Worker) -> T + Send + Sync + 'static,
{
    let Settings { listener, client, hooks } = settings;
    // A server that is handed over is closed whatever happens, also if the job has no use for it.
    let handed_over = match &listener {
        Listener::Bound(_, server) => Some(Listening(server.clone())),
        Listener::Unbound(_) => None,
    };
    let (builders, held) = match config.communication {
        CommunicationConfig::Cluster { threads, process, addresses, report, zerocopy } => {
            let shape = Shape::new(process, threads, addresses)?;
            let port = Arc::new(Port::open(listener, &shape, client)?);
            let streams = rendezvous::meet(&port, &shape, report)?;
            let within_process =
                if zerocopy { ProcessBuilder::new_bytes_vector } else { ProcessBuilder::new_typed_vector };
            let local = within_process(threads, hooks.refill.clone(), hooks.spill.clone());
            let (builders, network_threads) =
                initialize_networking_from_sockets(local, streams, process, threads, hooks)
                    .map_err(|error| Error::Timely(error.to_string()))?;
            // The streams keep the port, so that it is free when the job is over, whenever the guards are joined.
            let port = (shape.processes() == 1).then_some(port);
            (builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new((network_threads, port)) as _)
        }
        alone => alone.try_build_with(hooks).map_err(Error::Timely)?,
    };
    timely::execute::execute_from(builders, Box::new((held, handed_over)), config.worker, logic).map_err(Error::Timely)
}

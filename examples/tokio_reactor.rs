//! A manual reactor inside a single-threaded tokio runtime, which waits on the reactor's descriptor. A client asks a
//! server for squares, and the whole program has one thread.
//!
//! `cargo run --example tokio_reactor`

mod support;

const ABOUT: &str = "\
Drives taskwire from a single-threaded tokio runtime, with no thread of taskwire's own.

A client asks a server on loopback for 100,000 squares, and the program checks their sum.";

fn main() -> std::process::ExitCode {
    support::run(clap::Command::new("tokio_reactor").about(ABOUT), |_| run())
}

#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
fn run() -> support::Result {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(unix::run())
}

#[cfg(not(all(unix, not(mio_unsupported_force_poll_poll))))]
fn run() -> support::Result {
    support::say!("this example needs a reactor with a descriptor, which only Unix has")
}

#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod unix {
    use crate::support::{Result, say};
    use std::convert::Infallible;
    use std::time::Duration;
    use taskwire::{Channel, Context, Delivery, Reactor, TaskId, TaskQueue};
    use tokio::io::{Interest, unix::AsyncFd};
    use tokio::time::timeout;

    const ASKER: TaskId = TaskId(1);
    const SQUARER: TaskId = TaskId(2);
    const NUMBERS: u64 = 100_000;

    pub async fn run() -> Result<()> {
        let (context, reactor) = Context::manual()?;
        // The reactor is not `Send`, so it is driven here or in a `LocalSet`, and not by `tokio::spawn`.
        tokio::select! {
            Err(error) = drive(reactor) => Err(error),
            outcome = timeout(Duration::from_secs(60), exchange(&context)) => outcome?,
        }
    }

    /// Turns the reactor whenever it has work. It fails with `Error::Closed` once the context has ended.
    async fn drive(reactor: Reactor) -> Result<Infallible> {
        // SAFETY: a reactor keeps one descriptor open for as long as it lives, and this one is never replaced.
        #[allow(unsafe_code)]
        let mut reactor = unsafe { AsyncFd::register_with_interest(reactor, Interest::READABLE) }
            .map_err(|error| error.into_parts().1)?;
        loop {
            reactor.get_mut().turn(Some(Duration::ZERO))?;
            match reactor.get_mut().next_timeout() {
                Some(Duration::ZERO) => tokio::task::yield_now().await,
                limit => {
                    if let Ok(readable) = timeout(limit.unwrap_or(Duration::MAX), reactor.readable()).await {
                        // Before the turn, so that whatever comes during it counts as new.
                        readable?.clear_ready();
                    }
                }
            }
        }
    }

    async fn exchange(context: &Context) -> Result<()> {
        let server = context.bind("127.0.0.1:0")?;
        let (questions, answers) = (server.register_queue(SQUARER)?, server.register_queue(ASKER)?);
        // A host name would be resolved on a short-lived thread. An address needs none.
        let client = context.connect_async(server.local_addr())?;
        let (asking, answering) = (client.channel(ASKER, SQUARER)?, client.channel(SQUARER, ASKER)?);

        let ((), (), sum) = tokio::try_join!(ask(asking), square(&questions, answering), add_up(&answers))?;
        assert_eq!(sum, (0..NUMBERS).map(|number| number * number).sum::<u64>());
        #[cfg(target_os = "linux")]
        assert_eq!(std::fs::read_dir("/proc/self/task")?.count(), 1, "a thread was started");
        say!("{NUMBERS} squares added up to {sum}, on one thread")?;

        client.close_async().await?;
        Ok(server.close_async().await?)
    }

    async fn ask(mut output: Channel) -> Result<()> {
        for number in 0..NUMBERS {
            output.send_async(&number.to_le_bytes()).await?;
        }
        Ok(output.finish()?)
    }

    async fn square(input: &TaskQueue, mut output: Channel) -> Result<()> {
        while let Some(numbers) = next_numbers(input).await? {
            for number in numbers {
                output.send_async(&(number * number).to_le_bytes()).await?;
            }
        }
        Ok(output.finish()?)
    }

    async fn add_up(input: &TaskQueue) -> Result<u64> {
        let mut sum = 0;
        while let Some(numbers) = next_numbers(input).await? {
            sum += numbers.iter().sum::<u64>();
        }
        Ok(sum)
    }

    /// `None` at the end of the queue's only channel.
    async fn next_numbers(input: &TaskQueue) -> Result<Option<Vec<u64>>> {
        match input.recv_async().await? {
            Delivery::Batch(batch) => batch.iter().map(|it| Ok(Some(u64::from_le_bytes(it.try_into()?)))).collect(),
            Delivery::End(_) => Ok(None),
            other => Err(format!("unexpected {other:?}").into()),
        }
    }
}

//! `peers <scenario> <contender[,contender..]|all> [size]`: see README.md.

mod contenders;
mod link;
#[path = "../../../tests/support/loopback.rs"]
mod loopback;
mod operator;
#[path = "../../../tests/support/proxy.rs"]
mod proxy;
mod scenarios;
mod sys;

use contenders::{batched::Batched, grpc::Grpc, raw::Raw, timely::Timely, tokio_framed::TokioFramed, zeromq::ZeroMq};
use link::Result;
use scenarios::{FAILURE, Metrics, run};
use std::process::{Command, exit};
use std::time::Duration;

type Runner = fn(&str, usize) -> Result<Metrics>;

const CONTENDERS: &[(&str, Runner)] = &[
    ("taskwire", run::<contenders::taskwire::Channels<false, 0>>),
    ("taskwire-host", run::<contenders::taskwire::Channels<true, 0>>),
    ("taskwire-host-spin", run::<contenders::taskwire::Channels<true, 100>>),
    ("taskwire-message", run::<contenders::taskwire::Messages>),
    ("taskwire-local", run::<contenders::taskwire::Local>),
    ("taskwire-spin", run::<contenders::taskwire::Channels<false, 100>>),
    ("raw64", run::<Raw<64, false>>),
    ("raw", run::<Raw<256, false>>),
    ("raw+crc", run::<Raw<256, true>>),
    ("timely", run::<Timely<false>>),
    ("timely-batch", run::<Batched<Timely<false>>>),
    ("timely-batch-window", run::<Batched<Timely<true>>>),
    ("zmq", run::<ZeroMq>),
    ("zmq-batch", run::<Batched<ZeroMq>>),
    ("tokio", run::<TokioFramed>),
    ("tokio-batch", run::<Batched<TokioFramed>>),
    ("tonic", run::<Grpc>),
    ("tonic-batch", run::<Batched<Grpc>>),
    #[cfg(feature = "iceoryx2")]
    ("iceoryx2", run::<contenders::iceoryx::Iceoryx>),
    #[cfg(feature = "iceoryx2")]
    ("iceoryx2-batch", run::<Batched<contenders::iceoryx::Iceoryx>>),
];
const ROUNDS: usize = 3;
/// Set in the child process that does a single run.
const CHILD: &str = "PEERS_CHILD";

fn main() -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (scenario, names, size) = match &args[..] {
        [scenario, names] => (scenario.as_str(), names, 100),
        [scenario, names, size] => (scenario.as_str(), names, size.parse().unwrap_or_else(|_| usage())),
        _ => usage(),
    };
    let find = |name| CONTENDERS.iter().find(|c| c.0 == name).unwrap_or_else(|| usage());
    let chosen: Vec<_> =
        if names == "all" { CONTENDERS.iter().collect() } else { names.split(',').map(find).collect() };
    if !scenarios::NAMES.contains(&scenario) || !(16..=1 << 20).contains(&size) {
        usage();
    }
    if std::env::var_os(CHILD).is_some() {
        child(chosen[0].1, scenario, size);
    }

    let rounds = std::env::var("PEERS_ROUNDS").map_or(Ok(ROUNDS), |n| n.parse())?;
    let mut results = vec![Runs::default(); chosen.len()];
    for _ in 0..rounds {
        for ((name, _), runs) in chosen.iter().zip(&mut results) {
            runs.add(scenario, name, size)?;
        }
    }
    for ((name, _), runs) in chosen.iter().zip(results) {
        println!("{scenario}\t{name}\t{size}{}", runs.columns());
    }
    Ok(())
}

fn usage() -> ! {
    let names: Vec<_> = CONTENDERS.iter().map(|c| c.0).collect();
    eprintln!("usage: peers <scenario> <contender[,contender..]|all> [size, 16 to 1048576, default 100]");
    eprintln!("scenarios: {}\ncontenders: {}", scenarios::NAMES.join(" "), names.join(" "));
    exit(2)
}

/// One run: prints a `name<TAB>value` line per metric, and a `failure` line if it failed.
fn child(runner: Runner, scenario: &str, size: usize) -> ! {
    sys::keep_freed_memory();
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_secs(30));
        println!("failure\ttimed out");
        exit(1)
    });
    std::panic::set_hook(Box::new(|panic| {
        let text = format!("panic: {}", panic.payload_as_str().unwrap_or("?"));
        println!("failure\t{}", FAILURE.get_or_init(|| text)); // now, in case an abort follows
    }));
    match runner(scenario, size) {
        Ok(metrics) => metrics.iter().for_each(|(name, value)| println!("{name}\t{value}")),
        Err(error) => drop(FAILURE.set(format!("error: {error}"))),
    }
    if let Some(failure) = FAILURE.get() {
        println!("failure\t{failure}");
    }
    // SAFETY: ends the process; skips C++ destructors that would race with live threads.
    unsafe { libc::_exit(0) }
}

#[derive(Clone, Default)]
struct Runs {
    metrics: Vec<(String, Vec<f64>)>,
    failures: Vec<String>,
}

impl Runs {
    fn add(&mut self, scenario: &str, name: &str, size: usize) -> Result {
        let args = [scenario, name, &size.to_string()];
        let output = Command::new(std::env::current_exe()?).env(CHILD, "1").args(args).output()?;
        let mut failure = None;
        for (key, value) in String::from_utf8(output.stdout)?.lines().filter_map(|line| line.split_once('\t')) {
            match self.metrics.iter_mut().find(|(name, _)| name == key) {
                _ if key == "failure" => failure = failure.or(Some(value.to_string())),
                Some((_, values)) => values.push(value.parse()?),
                None => self.metrics.push((key.to_string(), vec![value.parse()?])),
            }
        }
        if !output.status.success() {
            failure = Some(format!("{} [{}]", failure.unwrap_or_default(), output.status));
        }
        self.failures.extend(failure);
        Ok(())
    }

    /// `name=median` for each metric, the range of the first, and any failures.
    fn columns(mut self) -> String {
        let mut line = String::new();
        for (name, values) in &mut self.metrics {
            values.sort_by(f64::total_cmp);
            line += &format!("\t{name}={}", short(values[values.len() / 2]));
        }
        if let Some((_, values)) = self.metrics.first() {
            line += &format!("\trange={}..{}", short(values[0]), short(values[values.len() - 1]));
        }
        if let Some(first) = self.failures.first() {
            line += &format!("\tfailed={}\t{first}", self.failures.len());
        }
        line
    }
}

/// Three significant digits, or a whole number.
fn short(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) };
    format!("{value:.*}", decimals as usize)
}

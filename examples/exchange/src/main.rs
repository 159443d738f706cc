//! Sends the lines of a file to four tasks in another process, one of them slow, and checks that all arrived.

mod input;
mod jstorm;
mod listen;
mod send;
#[path = "../../support/mod.rs"]
mod support;
mod tally;

use clap::{Arg, ArgAction, ArgMatches};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use support::{Input, Result, say, value};
use taskwire::{LinkConfig, Protocol, TaskId};

const ABOUT: &str = "\
Sends the lines of a file to four tasks in another process, one of them slow, and checks that all arrived.

Without a command it starts that process itself, on this host.";

const EXAMPLES: &str = "\
Examples:
  exchange access.log
  zcat access.log.gz | exchange
  exchange listen 10.0.0.5:7700          on one host, and on another:
  exchange send 10.0.0.5:7700 access.log

Anyone who can reach the listener's address can send to it, and nothing is encrypted. Listen only on a network that you
trust. With 0.0.0.0 it listens on every network of the host.

Progress goes to standard error, and the counts to standard output. The exit status is 0 only if all arrived.";

const TASKS: [TaskId; 4] = [TaskId(1), TaskId(2), TaskId(3), TaskId(4)];
const SLOW_TASK: TaskId = TaskId(4);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);
/// The listener's first line of output ends with its address.
const LISTENING_ON: &str = "listening on ";
/// What `exchange` passes to the listener that it starts.
const CHILD: &str = "child";

fn main() -> ExitCode {
    support::run(command(), run)
}

fn command() -> clap::Command {
    let file = Input::argument("The lines to send", "eight million generated lines");
    let address = |help| Arg::new("ADDR").required(true).help(help);
    let listen = clap::Command::new("listen").about("Receive one exchange from another host");
    let send = clap::Command::new("send").about("Send to a listener on another host");
    let protocol = Arg::new("protocol").long("protocol").value_name("FORMAT").global(true);
    let protocol_help = "The wire format of `listen` or `send`\nJStorm's needs the feature `jstorm`";
    clap::Command::new("exchange")
        .about(ABOUT)
        .override_usage(
            "exchange [FILE]\n       exchange listen [OPTIONS] <ADDR>\n       exchange send [OPTIONS] <ADDR> [FILE]",
        )
        .after_help(EXAMPLES)
        .disable_help_subcommand(true)
        .arg(&file)
        .arg(protocol.value_parser(["native", "jstorm"]).default_value("native").help(protocol_help))
        .arg(Arg::new(CHILD).long(CHILD).action(ArgAction::SetTrue).hide(true))
        .subcommand(
            listen.arg(address("An address of this host, such as 10.0.0.5:7700. Anyone who reaches it can send.")),
        )
        .subcommand(send.arg(address("The listener's address, such as 10.0.0.5:7700")).arg(file))
}

fn run(arguments: &ArgMatches) -> Result {
    let protocol = match &*value::<String>(arguments, "protocol") {
        "jstorm" => jstorm::protocol()?,
        _ => Protocol::Native,
    };
    let address = |arguments| value::<String>(arguments, "ADDR");
    let lines = |arguments| input::open(Input::chosen(arguments));
    match arguments.subcommand() {
        Some((name, _)) if arguments.contains_id("FILE") => {
            Err(format!("nothing but options goes before `{name}`").into())
        }
        Some(("listen", arguments)) => listen::run(&address(arguments), protocol),
        Some((_, arguments)) => send::run(&address(arguments), protocol, lines(arguments)?),
        None if arguments.get_flag(CHILD) => listen::run_until_orphaned("127.0.0.1:0"),
        None if protocol == Protocol::Native => run_both(lines(arguments)?),
        None => Err("`--protocol jstorm` goes with `listen` or `send`".into()),
    }
}

fn link() -> LinkConfig {
    LinkConfig::new().job("exchange").session_timeout(Duration::from_secs(10))
}

fn run_both(lines: input::Lines) -> Result {
    let mut command = Command::new(std::env::current_exe()?);
    let mut listener = command.arg(format!("--{CHILD}")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // Waiting for a child closes its input, which this one takes for our death.
    let _lifeline = listener.stdin.take();
    let sent = send_to(&mut listener, lines);
    if sent.is_err() {
        listener.kill()?;
    }
    let status = listener.wait()?;
    sent?;
    if status.success() { Ok(()) } else { Err(format!("the receiving process failed ({status})").into()) }
}

fn send_to(listener: &mut Child, lines: input::Lines) -> Result {
    let mut output = BufReader::new(listener.stdout.take().ok_or("the receiving process has no output")?).lines();
    let greeting = output.next().ok_or("the receiving process did not start")??;
    let address = greeting.strip_prefix(LISTENING_ON).ok_or("the receiving process gave no address")?;
    say!("process {} is {greeting}", listener.id())?;
    send::run(address, Protocol::Native, lines)?;
    output.try_for_each(|line| say!("{}", line?))
}

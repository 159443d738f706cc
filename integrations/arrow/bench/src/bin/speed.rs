//! Rows a second, as ratios within one run.

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};
use std::io::{self, Write};
use taskwire_arrow_bench::{Contents, SIZES, Table, Transport};

/// Times taskwire-arrow beside its rivals over loopback. The contenders take turns in short rounds.
#[derive(Parser)]
struct Arguments {
    /// What to compare. The default is everything.
    cases: Vec<Case>,
    /// Rounds for each row of the result
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The rows in a batch. Each has to be a power of two, up to 65,536.
    #[arg(long, value_delimiter = ',', default_values_t = SIZES)]
    sizes: Vec<usize>,
    /// What the table holds
    #[arg(long, default_value = "lineitem")]
    table: Contents,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// taskwire-arrow over TCP and on one host, Arrow Flight, and the stream format on a bare socket
    Rivals,
    /// With and without lz4, on loopback
    Lz4,
    /// With and without lz4, through a relay that passes 1 Gbit/s
    Gigabit,
    /// With and without lz4, for random bytes through that relay
    Random,
}

/// Ways to do one thing. The fastest counts.
type Contender = (&'static str, Vec<Transport>);

fn main() -> io::Result<()> {
    let Arguments { cases, rounds, sizes, table } = Arguments::parse();
    if let Some(size) = sizes.iter().find(|&&size| !size.is_power_of_two() || size > 1 << 16) {
        Arguments::command()
            .error(ErrorKind::InvalidValue, format!("{size} is not a power of two up to 65,536"))
            .exit();
    }
    let lz4 = |gigabit| {
        [("lz4", true), ("plain", false)]
            .map(|(name, compress)| (name, vec![Transport::TaskwireWith { compress, gigabit }]))
    };
    let flight = [(1, 4), (1, 16), (2, 16)].map(|(threads, window_mib)| Transport::Flight { threads, window_mib });
    let rivals = [
        ("taskwire", vec![Transport::Taskwire]),
        ("on one host", vec![Transport::TaskwireOnOneHost]),
        ("Flight", flight.into()),
        ("bare, plain", vec![Transport::BareBuffered]),
        ("bare, tuned", vec![Transport::BareDirect]),
    ];
    let run = |title, contents, contenders: &[Contender], passes| {
        writeln!(io::stdout(), "{title}, in million rows a second; a ratio is the rounds' median, with its quartiles")?;
        sizes.iter().try_for_each(|&size| {
            writeln!(io::stdout(), "  {size} rows in a batch")?;
            compare(&Table::new(size, contents), contenders, passes, rounds)
        })
    };
    for case in if cases.is_empty() { Case::value_variants() } else { &cases } {
        match case {
            Case::Rivals => run("Rivals", table, &rivals, 8)?,
            Case::Lz4 => run("lz4 on loopback", table, &lz4(false), 16)?,
            Case::Gigabit => run("lz4 at 1 Gbit/s", table, &lz4(true), 1)?,
            Case::Random => run("lz4 on random bytes at 1 Gbit/s", Contents::Random, &lz4(true), 1)?,
        }
    }
    Ok(())
}

fn compare(table: &Table, contenders: &[Contender], passes: usize, rounds: u16) -> io::Result<()> {
    let mut rates: Vec<_> = contenders.iter().map(|(_, ways)| vec![Vec::new(); ways.len()]).collect();
    for _ in 0..rounds {
        for ((_, ways), rates) in contenders.iter().zip(&mut rates) {
            ways.iter().zip(rates).for_each(|(way, rates)| rates.push(way.run(table, passes).rows_per_second / 1e6));
        }
    }
    let is_ours = |(_, ways): &&Contender| matches!(ways[0], Transport::Taskwire | Transport::TaskwireOnOneHost);
    let ours = contenders.iter().take_while(is_ours).count().max(1);
    let median = |rates: &[f64]| quartiles(rates.to_vec())[1];
    for (index, ((name, ways), their_rates)) in contenders.iter().zip(&rates).enumerate() {
        let best = their_rates.iter().max_by(|a, b| median(a).total_cmp(&median(b))).unwrap();
        let mut line = format!("    {name:12}{:6.2}", median(best));
        for ((our_name, _), our_rates) in contenders.iter().zip(&rates).take(index.min(ours)) {
            let [low, middle, high] =
                quartiles(our_rates[0].iter().zip(best).map(|(ours, theirs)| ours / theirs).collect());
            line += &format!("   {our_name} has {middle:.2} times that ({low:.2} to {high:.2})");
        }
        for (way, rates) in ways.iter().zip(their_rates).filter(|_| ways.len() > 1) {
            line += &format!("   {way:?}: {:.2}", median(rates));
        }
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}

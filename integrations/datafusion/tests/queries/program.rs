//! The program, as a user runs it.

use crate::cluster::{ONE_AT_A_TIME, SCALE};
use crate::support::tpch;
use std::path::Path;
use std::process::{Command, Output};

const SALES: &str = include_str!("../../sales.csv");
const BY_CITY: &str = "select city, count(*) as n, sum(units) as units from t group by city order by city";
const CITIES: &str = "city,n,units\nLima,3,1201\nOslo,3,10\nSão Paulo,2,16\n";

fn program() -> Command {
    Command::new(env!("CARGO_BIN_EXE_taskwire-datafusion"))
}

/// Its output and its log, or its complaint.
fn outcome(command: &mut Command) -> Result<(String, String), String> {
    let _turn = ONE_AT_A_TIME.blocking_lock();
    let Output { status, stdout, stderr } = command.output().unwrap();
    match status.code() {
        Some(0) => Ok((String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())),
        Some(1) => Err(String::from_utf8(stderr).unwrap()),
        _ => panic!("{status}: {}", String::from_utf8_lossy(&stderr)),
    }
}

/// Runs `sql` over the table `t`, a file with these contents.
fn run(contents: impl AsRef<[u8]>, sql: &str) -> Result<(String, String), String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("the [first] 100% table");
    std::fs::write(&file, contents).unwrap();
    outcome(program().arg(sql).arg(format!("t={}", file.display())))
}

#[test]
fn the_readmes_command_prints_what_the_readme_says() {
    let (readme, sql) =
        (include_str!("../../README.md"), "select city, sum(units) from sales group by city order by city");
    let (rows, log) = outcome(program().args([sql, "sales.csv"]).current_dir(env!("CARGO_MANIFEST_DIR"))).unwrap();
    assert!(readme.contains(sql) && readme.contains(&rows), "{rows}");
    assert!(log.starts_with("3 rows; ") && log.contains("came from 3 workers"), "{log}");
}

#[test]
fn csv_gives_one_result_however_it_was_saved() {
    let excel = format!("\u{feff}{};;;\r\n", SALES.replace(',', ";").replace('\n', "\r\n").replace("units", "Units"));
    let quoted = SALES.replace("tea", "\"green\ntea\"");
    let spaced = format!("\n{}", SALES.replace("\nLima", "\n  \n Lima ").replace(',', ", ").replace('\n', ",\n"));
    let unicode = format!("\u{feff}{}", SALES.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [excel.into_bytes(), quoted.into_bytes(), spaced.into_bytes(), unicode] {
        assert_eq!(run(contents, BY_CITY).unwrap().0, CITIES);
    }
    assert_eq!(run("city,units\n", BY_CITY).unwrap().0, "city,n,units\n");
}

#[test]
fn a_csv_columns_type_loses_none_of_its_values() {
    let file = format!("Zip,N,Day,Share\n007,{0},2024-02-28,1\n12,{0},2024-03-01,0.5\n", i64::MAX);
    let sql = r#"select min("Zip") z, sum(N) n, max(day) + interval '1 day' d, sum(share) s from t"#;
    assert_eq!(run(file, sql).unwrap().0, "z,n,d,s\n007,18446744073709551614,2024-03-02,1.5\n");
}

#[test]
fn parquet_and_long_csv_are_read_in_shares_and_every_row_counts_once() {
    let csv = format!("key,n\n{}", String::from_iter((0..100_000).map(|n| format!("\"a\n{}\",{n}\n", n % 1000))));
    let sql = "select count(*) k, sum(s) s from (select sum(n) s from t group by key)";
    assert_eq!(run(csv, sql).unwrap().0, "k,s\n1000,4999950000\n");

    let folder = tempfile::tempdir().unwrap();
    ["1.parquet", "2.parquet"]
        .into_iter()
        .for_each(|name| _ = std::fs::copy(tpch::file("orders", SCALE), folder.path().join(name)));
    let mut command = program();
    command.arg("select count(*) n from twice join customer on o_custkey = c_custkey").args(["--workers", "2"]);
    command.arg(format!("twice={}", folder.path().display())).arg(tpch::file("customer", SCALE));
    assert_eq!(outcome(&mut command).unwrap().0, "n\n150000\n");
}

#[test]
fn a_fault_in_the_input_is_named() {
    let complains = |contents: &[u8], sql, words: &str| {
        let log = run(contents, sql).map_or_else(|complaint| complaint, |(_, log)| log);
        assert!(log.contains(words), "{log}");
    };
    complains(SALES.as_bytes(), "select town from t", "No field named town");
    complains(SALES.as_bytes(), "select * from sales", r#"over ["t"]"#);
    complains(
        b"city;price\nOslo;4\nLima;4,5\n",
        "select max(price) from t",
        r#""price" is read as text, since line 3 has "4,5""#,
    );
    complains(format!("Sales\n{SALES}").as_bytes(), BY_CITY, "line 2 has 4 values");
    complains(SALES.repeat(2).as_bytes(), BY_CITY, "line 10 repeats the names");
    complains(format!("{SALES}Total,,1227,\n").as_bytes(), BY_CITY, "line 10 counts as a row");
    complains(b"city\nS\xe3o Paulo\n", BY_CITY, "line 2 is not text in UTF-8");
    complains(b"city;units\nOslo;4.125\nLima;1.200\n", BY_CITY, r#""units" has "4.125" in line 2"#);
    let refusal = run(b"city;units\nOslo;4\nLima;1.200\n", BY_CITY).unwrap_err();
    assert!(refusal.contains(r#""units" has whole numbers, and "1.200" in line 3"#), "{refusal}");
    complains(b"city,units\nOslo,1\nOSLO,2\n", BY_CITY, r#""Oslo" and "OSLO", which look alike"#);
    complains(b"", BY_CITY, "it is empty");
}

#[test]
fn closed_output_is_no_failure() {
    let (_turn, (_, closed)) = (ONE_AT_A_TIME.blocking_lock(), std::io::pipe().unwrap());
    let mut program = program();
    program.arg("select * from sales").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("sales.csv"));
    assert!(program.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().success());
}

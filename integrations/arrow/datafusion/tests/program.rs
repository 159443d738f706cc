//! The program, as a user runs it.

use datafusion::arrow::array::{ArrayRef, DictionaryArray, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::datatypes::Int32Type;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Arc;

const SALES: &str = include_str!("../sales.csv");
const BY_CITY: &str = "city,count(*),sum(units)\nLima,3,1201\nOslo,3,10\nSão Paulo,2,16\n";

fn program(file: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_taskwire-datafusion"));
    command.arg(file).args(arguments.split(' '));
    command
}

/// What it prints for a file with these contents and its log, or its complaint.
fn run(contents: impl AsRef<[u8]>, arguments: &str) -> Result<(String, String), String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("the [first] 100% table");
    std::fs::write(&file, contents).unwrap();
    let Output { status, stdout, stderr } = program(&file, arguments).output().unwrap();
    match status.code() {
        Some(0) => Ok((String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())),
        Some(1) => Err(String::from_utf8(stderr).unwrap()),
        _ => panic!("{status}: {}", String::from_utf8_lossy(&stderr)),
    }
}

#[test]
fn csv_gives_one_result_however_it_was_saved() {
    let excel = format!("\u{feff}{};;;\r\n", SALES.replace(',', ";").replace('\n', "\r\n").replace("units", "Units"));
    let quoted = SALES.replace("tea", "\"green\ntea\"");
    let spaced = SALES.replace("\nLima", "\n  \n Lima ").replace(',', ", ");
    for (contents, workers) in [(SALES, 1), (&spaced, 3), (SALES, 12), (&excel, 3), (&quoted, 5)] {
        assert_eq!(run(contents, &format!("-g city --sum units -w {workers}")).unwrap().0, BY_CITY);
    }
    assert_eq!(run("city,units\n", "-g city --sum units").unwrap().0, "city,count(*),sum(units)\n");
}

#[test]
fn whole_numbers_add_up_exactly() {
    for separator in [",", ", "] {
        let file = format!("key,n\n{}", format!("a{separator}{}\n", i64::MAX).repeat(2));
        assert_eq!(run(file, "-g key --sum n").unwrap().0, "key,count(*),sum(n)\na,2,18446744073709551614\n");
    }
}

#[test]
fn parquet_is_read_in_shares_and_every_row_counts_once() {
    let names: Vec<_> = (0..30_000).map(|row| format!("the customer {:05}", row % 10_000)).collect();
    let columns: [(_, ArrayRef); 3] = [
        ("customer", Arc::new(StringArray::from(names))),
        ("kind", Arc::new(DictionaryArray::<Int32Type>::from_iter(["a", "b"].into_iter().cycle().take(30_000)))),
        ("units", Arc::new(Int64Array::from_iter_values(0..30_000))),
    ];
    let (batch, mut file) = (RecordBatch::try_from_iter(columns).unwrap(), Vec::new());
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(4000)).build();
    let mut writer = ArrowWriter::try_new(&mut file, batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).and(writer.close()).unwrap();

    let expected = (0..10_000).map(|n| format!("the customer {n:05},{},3,{}", ["a", "b"][n % 2], 3 * n + 30_000));
    let (groups, log) = run(file, "-g customer,kind --sum units -v").unwrap();
    assert!(groups.lines().skip(1).eq(expected));
    assert!(log.matches("has repartitioned").count() == 3 && !log.contains("repartitioned 0"), "{log}");
}

#[test]
fn a_fault_in_the_input_is_named() {
    assert!(run(SALES, "-g town").unwrap_err().contains(r#""town" is not one of the columns, which are ["city","#));
    assert!(
        run("city;price\nOslo;4,5\n", "-g city --avg price").unwrap_err().contains(r#"column "price" holds "4,5""#)
    );
    assert!(run(format!("Sales\n{SALES}"), "-g city").unwrap_err().contains("line 2 has 4 values"));
    assert!(run("city\nOslo\nOSLO\n", "-g city").unwrap().1.contains(r#""OSLO" and "Oslo" look alike"#));
    assert!(run("", "-g city").unwrap_err().contains("it is empty"));
}

#[test]
fn closed_output_is_no_failure() {
    let (_, closed) = std::io::pipe().unwrap();
    let mut program = program(&Path::new(env!("CARGO_MANIFEST_DIR")).join("sales.csv"), "-g city");
    assert!(program.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().success());
}

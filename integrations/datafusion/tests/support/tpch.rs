//! TPC-H's tables and queries, from `tpchgen`.

use datafusion::arrow::array::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use tpchgen::generators::*;
use tpchgen_arrow::*;

const TABLES: [&str; 8] = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"];

/// The values with which the standard validates its queries.
const PARAMETERS: [&str; 22] = [
    "90",
    "15|BRASS|EUROPE",
    "BUILDING|1995-03-15",
    "1993-07-01",
    "ASIA|1994-01-01",
    "1994-01-01|0.06|24",
    "FRANCE|GERMANY",
    "BRAZIL|AMERICA|ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY|0.0001",
    "MAIL|SHIP|1994-01-01",
    "special|requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9",
    "Brand#23|MED BOX",
    "300",
    "Brand#12|Brand#23|Brand#34|1|10|20",
    "forest|1994-01-01|CANADA",
    "SAUDI ARABIA",
    "13|31|23|29|30|18|17",
];

/// Query `number`, from 1 to 22, as one statement.
pub fn query(number: usize) -> String {
    let mut sql = tpchgen::q_and_a::queries::query(number as i32).unwrap().replace("day (3)", "day");
    let parameters: Vec<_> = PARAMETERS[number - 1].split('|').collect();
    for (index, value) in parameters.iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", index + 1), value);
    }
    let sql = sql.replace("revenue:s", "revenue");
    let statements: Vec<_> = sql.split(';').collect();
    match number {
        2 | 18 | 21 => format!("{} limit 100", statements[0]),
        3 => format!("{} limit 10", statements[0]),
        10 => format!("{} limit 20", statements[0]),
        15 => {
            format!("{}) {}", statements[0].replace("create view", "with").replacen(" as", " as (", 1), statements[1])
        }
        _ => statements[0].into(),
    }
}

fn generator(table: &str, scale: f64) -> Box<dyn RecordBatchReader> {
    match table {
        "customer" => Box::new(CustomerArrow::new(CustomerGenerator::new(scale, 1, 1))),
        "lineitem" => Box::new(LineItemArrow::new(LineItemGenerator::new(scale, 1, 1))),
        "nation" => Box::new(NationArrow::new(NationGenerator::new(scale, 1, 1))),
        "orders" => Box::new(OrderArrow::new(OrderGenerator::new(scale, 1, 1))),
        "part" => Box::new(PartArrow::new(PartGenerator::new(scale, 1, 1))),
        "partsupp" => Box::new(PartSuppArrow::new(PartSuppGenerator::new(scale, 1, 1))),
        "region" => Box::new(RegionArrow::new(RegionGenerator::new(scale, 1, 1))),
        _ => Box::new(SupplierArrow::new(SupplierGenerator::new(scale, 1, 1))),
    }
}

/// The table as uncompressed Parquet, which is written once and kept in `target/tmp`.
pub fn file(table: &str, scale: f64) -> PathBuf {
    static WRITING: Mutex<()> = Mutex::new(());
    let _writing = WRITING.lock().unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("tpch-{scale}"));
    let (partial, path) = (folder.join("partial"), folder.join(format!("{table}.parquet")));
    if !path.exists() {
        fs::create_dir_all(folder).unwrap();
        let batches = generator(table, scale);
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some((125_000.0 * scale) as usize));
        let output = File::create(&partial).unwrap();
        let mut writer = ArrowWriter::try_new(output, batches.schema(), Some(properties.build())).unwrap();
        batches.for_each(|batch| writer.write(&batch.unwrap()).unwrap());
        writer.close().unwrap();
        fs::rename(partial, &path).unwrap();
    }
    path
}

pub async fn register(session: &SessionContext, scale: f64) {
    for table in TABLES {
        let path = file(table, scale);
        session.register_parquet(table, path.to_str().unwrap(), ParquetReadOptions::new()).await.unwrap();
    }
}

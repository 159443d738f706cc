//! The aggregate that the user asks for.

use crate::input;
use anyhow::{Context as _, Result, bail};
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::functions_aggregate::expr_fn::{avg, count, max, min, sum};
use datafusion::prelude::{DataFrame, Expr, SessionContext, cast, ident, lit, try_cast};
use std::path::PathBuf;

/// A sum of 64-bit integers would wrap around silently.
const WHOLE_NUMBER: DataType = DataType::Decimal128(20, 0);

type Aggregate = fn(Expr) -> Expr;

#[derive(clap::Args)]
pub struct Query {
    /// A Parquet file, or CSV in UTF-8 whose first line names the columns, separated by , ; | or a tab
    file: PathBuf,
    /// The columns to group by, separated by commas
    #[arg(short, long, value_name = "COLUMNS", value_delimiter = ',', required = true)]
    group_by: Vec<String>,
    /// Columns of numbers to add up
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    sum: Vec<String>,
    /// Columns of numbers to average
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    avg: Vec<String>,
    /// Columns of numbers to take the least of
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    min: Vec<String>,
    /// Columns of numbers to take the greatest of
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    max: Vec<String>,
}

impl Query {
    /// How many of the result's first columns are the groups' keys.
    pub fn keys(&self) -> usize {
        self.group_by.len()
    }

    pub fn reading(&self) -> String {
        format!("cannot read {:?}", self.file)
    }

    pub async fn frame(&self, session: &SessionContext) -> Result<DataFrame> {
        let table = input::open(&self.file, session).await.with_context(|| self.reading())?;
        let mut keys = Vec::new();
        for name in &self.group_by {
            let key = ident(find(&table, name)?.name()).alias(name);
            if keys.contains(&key) {
                bail!("--group-by names {name:?} twice");
            }
            keys.push(key);
        }
        let mut aggregates = vec![count(lit(1)).alias("count(*)")];
        let functions: [(_, _, Aggregate); 4] =
            [("sum", &self.sum, sum), ("avg", &self.avg, avg), ("min", &self.min, min), ("max", &self.max, max)];
        for (label, names, function) in functions {
            for name in names {
                aggregates
                    .push(function(numbers(&table, find(&table, name)?).await?).alias(format!("{label}({name})")));
            }
        }
        Ok(table.aggregate(keys, aggregates)?)
    }
}

/// Letter case matters only where it tells two columns apart.
fn find<'a>(table: &'a DataFrame, name: &str) -> Result<&'a Field> {
    let fields = table.schema().fields();
    let similar: Vec<_> = fields.iter().filter(|field| field.name().trim().eq_ignore_ascii_case(name)).collect();
    match (fields.find(name), &similar[..]) {
        (Some((_, field)), _) | (None, &[field]) => Ok(field),
        _ => bail!(
            "{name:?} is not one of the columns, which are {:?}",
            Vec::from_iter(fields.iter().map(|field| field.name()))
        ),
    }
}

async fn numbers(table: &DataFrame, field: &Field) -> Result<Expr> {
    let (name, column) = (field.name(), ident(field.name()));
    match field.data_type() {
        data_type if data_type.is_integer() => return Ok(cast(column, WHOLE_NUMBER)),
        data_type if data_type.is_numeric() => return Ok(column),
        DataType::Null => return Ok(cast(column, DataType::Float64)),
        DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8 => {}
        other => bail!("column {name:?} holds {other}, not numbers"),
    }
    if first_that_is_not(DataType::Int64, table, &column).await?.is_none() {
        return Ok(cast(column, WHOLE_NUMBER));
    }
    match first_that_is_not(DataType::Float64, table, &column).await? {
        Some(text) => {
            bail!("column {name:?} holds {text:?}; write numbers as in -1234.5, and leave a missing one empty")
        }
        None => Ok(cast(column, DataType::Float64)),
    }
}

async fn first_that_is_not(data_type: DataType, table: &DataFrame, texts: &Expr) -> Result<Option<String>> {
    let is_other = texts.clone().is_not_null().and(try_cast(texts.clone(), data_type).is_null());
    let others = table.clone().filter(is_other)?.select([cast(texts.clone(), DataType::Utf8)])?;
    let first = others.limit(0, Some(1))?.collect().await?.into_iter().find(|batch| batch.num_rows() > 0);
    Ok(first.map(|batch| batch.column(0).as_string::<i32>().value(0).to_owned()))
}

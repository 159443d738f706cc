//! Finds the type of a CSV column from all of its values.

use anyhow::{Result, bail};
use datafusion::arrow::compute::kernels::cast_utils::Parser;
use datafusion::arrow::datatypes::{DataType, Date32Type, Field, TimeUnit, TimestampMicrosecondType};
use icu_normalizer::ComposingNormalizer;
use std::collections::HashMap;

/// A column with more different texts than this is not one of labels, and its spellings are not compared further.
const MOST_SPELLINGS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Whole,
    Fraction,
    Date,
    Time,
    Truth,
    /// Digits with a zero in front, or too many for a number, as in a postcode or an id.
    Code,
    Text,
}

impl Kind {
    fn of(value: &str) -> Self {
        let digits = value.strip_prefix(['-', '+']).unwrap_or(value);
        let is_dated = value.len() >= 10 && value.as_bytes()[4] == b'-';
        if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
            if digits.len() > 28 || digits.len() > 1 && digits.starts_with('0') { Self::Code } else { Self::Whole }
        } else if value.parse().is_ok_and(f64::is_finite) {
            Self::Fraction
        } else if is_dated && value.len() == 10 && Date32Type::parse(value).is_some() {
            Self::Date
        } else if is_dated && TimestampMicrosecondType::parse(value).is_some() {
            Self::Time
        } else if value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false") {
            Self::Truth
        } else {
            Self::Text
        }
    }

    fn with(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::Whole, wider @ Self::Fraction) | (Self::Date, wider @ Self::Time) => wider,
            _ if self == other => self,
            _ => Self::Text,
        }
    }
}

#[derive(Default)]
pub struct Column {
    pub name: String,
    kind: Option<Kind>,
    /// The most that its whole numbers can add up to.
    magnitude: u128,
    values: u64,
    /// The values that have more digits than letters, as numbers and dates do in any notation.
    numeric_values: u64,
    /// The first value that is only text, or else that does not go with the earlier ones, and its line.
    misfit: Option<(Kind, String, u64)>,
    /// The first value such as 1.200, whose point may separate thousands, and its line.
    grouped: Option<(String, u64)>,
    /// Whether another value shows that its points are decimal ones.
    has_decimals: bool,
    /// Its texts, by their plainest form.
    spellings: HashMap<String, String>,
    look_alikes: Option<[String; 2]>,
}

impl Column {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn see(&mut self, value: &str, line: u64) {
        if value.is_empty() {
            return;
        }
        let kind = Kind::of(value);
        let joint = *self.kind.insert(self.kind.map_or(kind, |earlier| earlier.with(kind)));
        if kind == Kind::Whole {
            self.magnitude = self.magnitude.saturating_add(value.parse().map_or(0, i128::unsigned_abs));
        }
        if kind == Kind::Fraction {
            let (whole, rest) = value.trim_start_matches(['-', '+']).split_once('.').unwrap_or_default();
            if (1..=3).contains(&whole.len()) && !whole.starts_with('0') && rest.len() == 3 {
                self.grouped.get_or_insert_with(|| (value.into(), line));
            } else {
                self.has_decimals = true;
            }
        }
        if kind == Kind::Text && self.look_alikes.is_none() && self.spellings.len() < MOST_SPELLINGS {
            let plain = ComposingNormalizer::new_nfkc().normalize(value.trim_end_matches('.')).to_lowercase();
            let other = self.spellings.entry(plain).or_insert_with(|| value.into());
            self.look_alikes = (other != value).then(|| [other.clone(), value.into()]);
        }
        let count = |is_counted: fn(&char) -> bool| value.chars().filter(is_counted).count();
        self.values += 1;
        self.numeric_values +=
            u64::from(kind != Kind::Text || count(char::is_ascii_digit) > count(|c| c.is_alphabetic()));
        if joint >= Kind::Code && self.misfit.as_ref().is_none_or(|(worst, ..)| kind >= Kind::Code && kind > *worst) {
            self.misfit = Some((kind, value.into(), line));
        }
    }

    /// `None` for a column with neither a name nor a value.
    pub fn field(&self, place: usize) -> Option<Field> {
        let data_type = match self.kind {
            None if self.name.is_empty() => return None,
            // A sum of 64-bit integers would wrap around silently.
            Some(Kind::Whole) if self.magnitude > i64::MAX as u128 => DataType::Decimal128(28, 0),
            None | Some(Kind::Whole) => DataType::Int64,
            Some(Kind::Fraction) => DataType::Float64,
            Some(Kind::Date) => DataType::Date32,
            Some(Kind::Time) => DataType::Timestamp(TimeUnit::Microsecond, None),
            Some(Kind::Truth) => DataType::Boolean,
            Some(Kind::Code | Kind::Text) => DataType::Utf8,
        };
        let name = if self.name.is_empty() { format!("column_{}", place + 1) } else { self.name.clone() };
        Some(Field::new(name, data_type, true))
    }

    /// How it may differ from what the user means. It fails where a wrong reading is as likely as the right one.
    pub fn doubt(&self) -> Result<Option<String>> {
        const ADVICE: &str = "write numbers as in -1234.5 and dates as in 2024-12-31, and leave a missing value empty";
        let doubt = match (&self.misfit, &self.grouped, &self.look_alikes) {
            // Text compares and sorts by other rules than the numbers or dates that it looks like.
            (Some((_, value, line)), ..) if 2 * self.numeric_values >= self.values => {
                format!("is read as text, since line {line} has {value:?}; {ADVICE}")
            }
            (None, Some((value, line)), _) if !self.has_decimals && self.magnitude > 0 => bail!(
                "column {:?} has whole numbers, and {value:?} in line {line}; drop the point if it separates thousands, or else \
                 add a 0",
                self.name
            ),
            (None, Some((value, line)), _) if !self.has_decimals => {
                format!("has {value:?} in line {line}, whose point is read as a decimal one; {ADVICE}")
            }
            (.., Some([one, other])) => format!("has {one:?} and {other:?}, which look alike and are kept apart"),
            _ => return Ok(None),
        };
        Ok(Some(format!("column {:?} {doubt}", self.name)))
    }
}

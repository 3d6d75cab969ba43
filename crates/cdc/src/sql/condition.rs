//! Parses the subset of WHERE that a row filter may use. Unlike the other parsers here, it validates.

use std::cmp::Ordering;

use super::Dialect;
use super::cursor::TokenCursor;
use super::lexer::TokenKind;
use crate::schema::collation;

const DEPTH_MAX: usize = 64;
const SUBSET: &str = "compare columns with constants, using =, <>, <, <=, >, >=, <=>, IN, BETWEEN, \
                      IS NULL, LIKE, AND, OR and NOT";

/// Tests joined by SQL's three-valued logic.
#[derive(Debug, Clone)]
pub enum Condition<T> {
    Test(T),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

/// A test of one column.
#[derive(Debug, Clone)]
pub struct ColumnTest {
    pub column: String,
    /// From COLLATE, or `binary` for the BINARY operator.
    pub collation: Option<String>,
    pub kind: TestKind,
}

/// What is asked of the column's value.
#[derive(Debug, Clone)]
pub enum TestKind {
    IsNull,
    Compare(Operator, Literal),
    /// With its escape character.
    Like(String, char),
}

/// A comparison with the column on its left.
#[derive(Debug, Clone, Copy)]
pub struct Operator {
    /// Whether it holds if the value is less, equal and greater.
    holds: [bool; 3],
    /// `<=>`, which is never NULL.
    pub is_null_safe: bool,
}

/// A constant.
#[derive(Debug, Clone, PartialEq)]
pub enum Literal {
    Null,
    /// As written, with its sign.
    Number(String),
    Text(String),
    Bytes(Vec<u8>),
}

impl Operator {
    fn of(symbol: &str) -> Option<Self> {
        let holds = match symbol {
            "!=" => [true, false, true],
            "<=>" => [false, true, false],
            "=" | "<>" | "<" | "<=" | ">" | ">=" => ['<', '=', '>'].map(|it| symbol.contains(it)),
            _ => return None,
        };
        let is_null_safe = symbol == "<=>";
        Some(Self {
            holds,
            is_null_safe,
        })
    }

    #[inline]
    pub fn holds(self, ordering: Ordering) -> bool {
        self.holds[(ordering as i8 + 1) as usize]
    }
}

impl<T> Condition<T> {
    /// The same logic over other tests.
    pub fn try_map<U, E>(
        &self,
        map: &mut impl FnMut(&T) -> Result<U, E>,
    ) -> Result<Condition<U>, E> {
        let mut each = |parts: &[Self]| {
            parts
                .iter()
                .map(|it| it.try_map(map))
                .collect::<Result<_, _>>()
        };
        Ok(match self {
            Self::All(parts) => Condition::All(each(parts)?),
            Self::Any(parts) => Condition::Any(each(parts)?),
            Self::Not(inner) => Condition::Not(inner.try_map(map)?.into()),
            Self::Test(test) => Condition::Test(map(test)?),
        })
    }

    /// `None` is NULL.
    pub fn evaluate<E>(
        &self,
        test: &impl Fn(&T) -> Result<Option<bool>, E>,
    ) -> Result<Option<bool>, E> {
        let (parts, decisive) = match self {
            Self::Test(it) => return test(it),
            Self::Not(inner) => return Ok(inner.evaluate(test)?.map(|it| !it)),
            Self::All(parts) => (parts, false),
            Self::Any(parts) => (parts, true),
        };
        let mut result = Some(!decisive);
        for part in parts {
            match part.evaluate(test)? {
                Some(value) if value == decisive => return Ok(Some(value)),
                value => result = value.and(result),
            }
        }
        Ok(result)
    }

    fn negated_if(self, is_negated: bool) -> Self {
        match is_negated {
            true => Self::Not(self.into()),
            false => self,
        }
    }
}

/// The error names the place, and what is allowed.
pub fn parse(text: &str) -> Result<Condition<ColumnTest>, String> {
    let mut parser = Parser {
        cursor: TokenCursor::new(text.as_bytes(), "", Dialect::default()),
        depth: 0,
        remedy: SUBSET,
    };
    let condition = parser.disjunction();
    // A server would run what is in a versioned comment.
    condition
        .filter(|_| parser.cursor.at_end() && !text.contains("/*!"))
        .ok_or_else(|| {
            let at = parser.cursor.peek().map_or(text.len(), |it| it.start);
            match text.get(at..).unwrap_or_default() {
                "" => format!(
                    "the condition is not understood at its end; {}",
                    parser.remedy
                ),
                rest => format!(
                    "the condition is not understood at `{rest:.30}`; {}",
                    parser.remedy
                ),
            }
        })
}

type Parsed = Option<Condition<ColumnTest>>;

struct Parser<'a> {
    cursor: TokenCursor<'a>,
    depth: usize,
    remedy: &'static str,
}

impl Parser<'_> {
    fn disjunction(&mut self) -> Parsed {
        let conjunction = |it: &mut Self| it.joined("AND", Self::negation, Condition::All);
        self.joined("OR", conjunction, Condition::Any)
    }

    fn joined(
        &mut self,
        word: &str,
        part: impl Fn(&mut Self) -> Parsed,
        join: fn(Vec<Condition<ColumnTest>>) -> Condition<ColumnTest>,
    ) -> Parsed {
        let mut parts = vec![part(self)?];
        while self.cursor.eat(word) {
            parts.push(part(self)?);
        }
        if parts.len() == 1 {
            parts.pop()
        } else {
            Some(join(parts))
        }
    }

    fn negation(&mut self) -> Parsed {
        if self.depth == DEPTH_MAX {
            return self.refuse("nest it less deeply");
        }
        self.depth += 1;
        let condition = if self.cursor.eat("NOT") {
            self.negation()?.negated_if(true)
        } else if self.cursor.eat("(") {
            let inner = self.disjunction()?;
            self.cursor.eat(")").then_some(inner)?
        } else {
            self.predicate()?
        };
        self.depth -= 1;
        Some(condition)
    }

    fn predicate(&mut self) -> Parsed {
        if let Some(literal) = self.literal() {
            let mut operator = self.operator()?;
            operator.holds.reverse();
            return Some(self.column()?(TestKind::Compare(operator, literal)));
        }
        let test = self.column()?;
        let compare =
            |symbol, literal| Some(test(TestKind::Compare(Operator::of(symbol)?, literal)));
        if let Some(operator) = self.operator() {
            return Some(test(TestKind::Compare(operator, self.literal()?)));
        }
        if self.cursor.eat("IS") {
            let is_negated = self.cursor.eat("NOT");
            return (self.cursor.eat("NULL"))
                .then(|| test(TestKind::IsNull).negated_if(is_negated));
        }
        let is_negated = self.cursor.eat("NOT");
        let condition = if self.cursor.eat_phrase(&["IN", "("]) {
            let items = self.literals(",", usize::MAX)?;
            self.cursor.eat(")").then_some(())?;
            Condition::Any(
                items
                    .into_iter()
                    .map(|it| compare("=", it))
                    .collect::<Option<_>>()?,
            )
        } else if self.cursor.eat("BETWEEN") {
            let [low, high] = self.literals("AND", 2)?.try_into().ok()?;
            Condition::All(vec![compare(">=", low)?, compare("<=", high)?])
        } else if self.cursor.eat("LIKE") {
            let pattern = self.text()?;
            let escape = match self.cursor.eat("ESCAPE") {
                true => self
                    .text()?
                    .parse()
                    .ok()
                    .filter(|it: &char| it.is_ascii() && !"%_".contains(*it))?,
                false => '\\',
            };
            test(TestKind::Like(pattern, escape))
        } else {
            compare("<>", Literal::Number("0".into())).filter(|_| !is_negated)?
        };
        Some(condition.negated_if(is_negated))
    }

    /// Returns a function that makes a test of the column.
    fn column(&mut self) -> Option<impl Fn(TestKind) -> Condition<ColumnTest> + use<>> {
        let mut collation = self.cursor.eat("BINARY").then(|| "binary".to_owned());
        let is_call = self
            .cursor
            .peek_second()
            .is_some_and(|it| it.is("(") || it.is("."));
        self.cursor
            .peek()
            .filter(|it| it.can_be_name() && !is_call)?;
        let column = self.cursor.name()?;
        if collation.is_none() && self.cursor.eat("COLLATE") {
            collation = Some(collation::normalized(&self.cursor.name()?));
        }
        Some(move |kind| {
            let (column, collation) = (column.clone(), collation.clone());
            Condition::Test(ColumnTest {
                column,
                collation,
                kind,
            })
        })
    }

    fn operator(&mut self) -> Option<Operator> {
        let (mut ahead, mut symbol) = (self.cursor.clone(), String::new());
        while let Some(token) = ahead.peek().filter(|it| it.is_any(&["<", ">", "=", "!"]))
            && (symbol.is_empty() || token.start == ahead.consumed_end())
        {
            symbol.push(token.text[0].into());
            ahead.advance();
        }
        Operator::of(&symbol).inspect(|_| self.cursor = ahead)
    }

    /// A server compares a list of numbers and strings as doubles.
    fn literals(&mut self, separator: &str, count_max: usize) -> Option<Vec<Literal>> {
        let mut all = vec![self.literal()?];
        while all.len() < count_max && self.cursor.eat(separator) {
            all.push(self.literal()?);
        }
        let mut kinds = all
            .iter()
            .filter(|it| **it != Literal::Null)
            .map(std::mem::discriminant);
        let first = kinds.next();
        match kinds.all(|it| Some(it) == first) {
            true => Some(all),
            false => self.refuse("give IN and BETWEEN either numbers or strings"),
        }
    }

    /// Consumes nothing if there is none.
    fn literal(&mut self) -> Option<Literal> {
        if let Some(bytes) = self.cursor.binary_literal() {
            return Some(Literal::Bytes(bytes));
        }
        let mut ahead = self.cursor.clone();
        let sign = if ahead.eat("-") { "-" } else { "" };
        let token = ahead.advance()?;
        let literal = match token.kind {
            TokenKind::Number => {
                Literal::Number(format!("{sign}{}", str::from_utf8(token.text).ok()?))
            }
            _ if !sign.is_empty() => return None,
            TokenKind::String => return self.text().map(Literal::Text),
            _ if token.is("NULL") => Literal::Null,
            _ if token.is("TRUE") => Literal::Number("1".into()),
            _ if token.is("FALSE") => Literal::Number("0".into()),
            _ => return None,
        };
        self.cursor = ahead;
        Some(literal)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.cursor.string_bytes()?).ok()
    }

    fn refuse<T>(&mut self, remedy: &'static str) -> Option<T> {
        self.remedy = remedy;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_outside_the_subset_is_refused_with_its_place() {
        for (text, place) in [
            ("lower(a) = 'x'", "`lower(a)"),
            ("a = b", "`b`"),
            ("a + 1 = 2", "`+ 1"),
            ("t.a = 1", "`t.a"),
            ("a = 1 AND", "its end"),
            ("a = 'x", "`'x`"),
            ("a IN (1, 'x')", "numbers or strings"),
            ("a = 1 || b = 2", "`|| b"),
            ("a < = 1", "`= 1`"),
            ("a = 1 /*!50000 OR b = 2 */", "not understood"),
            (&"(".repeat(100_000), "less deeply"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(place), "{text:.40}: {error}");
        }
    }

    #[test]
    fn random_text_never_panics() {
        let words = [
            "a", "`b`", "NOT", "(", ")", "IN", ",", "1", "-", "'é'", "x'41'", "<", "=", ">", "AND",
            "BETWEEN", "LIKE", "ESCAPE", "IS", "NULL", "BINARY", "é", "'",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = || {
            Vec::from_iter((0..random.usize(..7)).map(|_| words[random.usize(..words.len())]))
                .join(" ")
        };
        assert!((0..50_000).filter(|_| parse(&text()).is_ok()).count() > 100);
    }
}

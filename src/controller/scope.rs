//! Which Models this controller acts on. The filters run here, not in the API server, so that the scope can change
//! without a new list, and so that the store's collector still sees every Model.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::{Expression, Selector, SelectorExt};
use regex::Regex;

#[derive(Debug, Default)]
pub(super) struct Scope {
    pub namespaces: Option<Selector>,
    pub models: Option<Selector>,
}

type Labels = BTreeMap<String, String>;

impl Scope {
    pub fn takes_model(&self, labels: &Labels) -> bool {
        self.models.as_ref().is_none_or(|selector| selector.matches(labels))
    }

    /// A namespace that isn't known yet has no labels to go by.
    pub fn takes_namespace(&self, labels: Option<&Labels>) -> bool {
        self.namespaces.as_ref().is_none_or(|selector| labels.is_some_and(|labels| selector.matches(labels)))
    }
}

/// Reads what `kubectl --selector` takes: `a=b,c!=d,e,!f,g in (h,i),j notin (k)`.
pub(super) fn parse_selector(text: &str) -> Result<Selector, String> {
    let term = r"^\s*(?<not>!)?\s*(?<key>[\w./-]+)(?:\s*(?<op>==?|!=)\s*(?<value>[\w.-]*)|\s+(?<set>in|notin)\s*\((?<values>[\w\s.,-]*)\))?\s*(?:,|$)";
    let term = Regex::new(term).expect("the pattern is tested");
    let (mut rest, mut expressions) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        let invalid = || format!("{rest:?} is not a label selector: write it like team=vision,tier in (a,b),!canary");
        let found = term.captures(rest).ok_or_else(invalid)?;
        let part = |name| found.name(name).map_or("", |part| part.as_str());
        let key = part("key").to_owned();
        let values = || part("values").split(',').map(|value| value.trim().to_owned()).collect::<BTreeSet<_>>();
        expressions.push(match (part("not"), part("op"), part("set")) {
            ("", "", "") => Expression::Exists(key),
            ("!", "", "") => Expression::DoesNotExist(key),
            ("", "=" | "==", _) => Expression::Equal(key, part("value").into()),
            ("", "!=", _) => Expression::NotEqual(key, part("value").into()),
            ("", _, "in") => Expression::In(key, values()),
            ("", _, "notin") => Expression::NotIn(key, values()),
            _ => return Err(invalid()),
        });
        rest = &rest[found[0].len()..];
    }
    Ok(expressions.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_do_to_kubectl() {
        let labels = Labels::from([("team".into(), "vision".into()), ("example.com/tier".into(), "b".into())]);
        let matches = |text| parse_selector(text).unwrap().matches(&labels);
        for text in ["", "team", "team == vision", "example.com/tier in (a, b),!canary", "zone!=x,team notin (audio)"] {
            assert!(matches(text), "{text}");
        }
        for text in ["!team", "team=", "team=vision,zone", "team notin (audio,vision)", "team!=vision"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_malformed_selector_is_refused() {
        for text in ["=a", "a in b", "a in (b", "!a=b", "a b", "a,,b"] {
            assert!(parse_selector(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_unknown_namespace_is_out_of_scope_even_for_a_negative_selector() {
        let scope = Scope { namespaces: parse_selector("!system").ok(), models: None };
        assert!(scope.takes_namespace(Some(&Labels::new())) && !scope.takes_namespace(None));
    }
}

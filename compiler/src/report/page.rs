//! `report.html`: one page that needs no other file.

use super::Report;

pub(super) fn render(report: &Report) -> Result<String, minijinja::Error> {
    let templates = minijinja::Environment::new();
    templates.render_named_str("report.html", include_str!("report.html"), minijinja::value::Serde(report))
}

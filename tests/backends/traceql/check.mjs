// Reads a JSON list of TraceQL queries, and prints the list of those that do not parse.
import { readFileSync } from "node:fs";
import { parser } from "@grafana/lezer-traceql";

function isBroken(query) {
  let broken = false;
  parser.parse(query).iterate({ enter: (node) => void (broken ||= node.type.isError) });
  return broken;
}

console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).filter(isBroken)));

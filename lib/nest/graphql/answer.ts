// A mutation's answer is more than its value: interceptors change that, and field resolvers add to it.
// So the schema's resolvers are wrapped. On a first run they note what each selected field gave, and on a
// replay they give that again, without calling the app. Checked against graphql 16 and Apollo Server 5.
// The answer costs one more store write. A retry that selects other fields is answered from the value instead.
import type { ExecutionContext } from '@nestjs/common';
import type { Call } from '../../engine/call.js';
import type { Execution } from '../../engine/execution.js';
import { valueFormat, type Operation } from '../../engine/operation.js';
import { DONE_FOR_NOW, type IdempotencyRecord, type KeptRecord } from '../../engine/record.js';
import { refuse } from '../../errors.js';
import { digest, isPlainObject } from '../../identity/fingerprint.js';
import { settlesWithin } from '../../time.js';
import { toGraphqlError } from '../exceptions.js';
import type { Invocation } from '../invocation.js';

type Resolver = (source: unknown, args: unknown, context: unknown, info: Info) => unknown;

interface Field {
  resolve?: Resolver;
}

/** Any of graphql's types. Its kind, such as `GraphQLList`, says which members it has. */
interface Type {
  readonly [Symbol.toStringTag]: string;
  readonly name: string;
  readonly ofType: Type;
  getFields(): Record<string, Field>;
  serialize: (value: unknown) => unknown;
  resolveType?: (value: unknown, context: unknown, info: Info, type: Type) => unknown;
  isTypeOf?: (value: unknown, context: unknown, info: Info) => unknown;
}

interface Schema {
  getMutationType(): Type | undefined;
  getTypeMap(): Record<string, Type>;
  getPossibleTypes(type: Type): readonly Type[];
}

interface Path {
  readonly prev?: Path;
  readonly key: string | number;
}

interface Info {
  readonly schema: Schema;
  readonly path: Path;
  readonly fieldName: string;
  readonly fieldNodes: readonly { selectionSet?: unknown; directives?: unknown }[];
  readonly returnType: Type;
  readonly fragments: Record<string, unknown>;
  readonly variableValues: Record<string, unknown>;
  readonly cacheControl?: unknown;
}

/** An answer, or a part of one. This is stored data. Only a built-in scalar is a bare value. */
type Part = string | number | boolean | null | Part[] | ObjectPart | LeafPart | FailedPart;

interface ObjectPart {
  readonly __typename: unknown;
  /** By alias. */
  readonly fields: Record<string, Part>;
}

interface LeafPart {
  readonly serialized: unknown;
}

interface FailedPart {
  readonly error: { readonly message: string; readonly extensions?: unknown } | null;
}

/** One execution of a mutation's field. */
interface FieldRun {
  /** `ended` once the interceptors have given their result. */
  stage: 'running' | 'ended';
  replay?: { readonly answer: Part };
  /** Takes a first run's answer, or `undefined` if it has none. It never rejects. */
  save?: (answer?: Part) => Promise<void>;
  recording?: Recording;
}

interface Recording {
  answer?: Part;
  /** How many resolvers are at work. */
  pending: number;
  readonly saved: Promise<void>;
  readonly finish: () => void;
}

/** Serializing these a second time changes nothing. Every schema in the process shares them. */
const BUILT_IN = new Set(['String', 'Int', 'Float', 'Boolean', 'ID']);

/** How long an answer waits for the app's commit. That may come only once the answer has been sent. */
const COMMIT_WAIT = 100;

const fieldRuns = new WeakMap<Path, FieldRun>();
/** The parts that a replay has given to graphql, which passes them on to resolvers. */
const replayed = new WeakSet<object>();
const wrapped = new WeakSet<object>();

/** Records a first run's answer beside its value, and replays it to a retry with the same selection. */
export function withAnswer(
  operation: Operation,
  invocation: Invocation,
  context: ExecutionContext,
): Operation {
  const { values, hub } = invocation.handler.runtime;
  const info = context.getArgByIndex<Info>(3);
  const fieldRun = fieldRuns.get(info.path);
  const selection = fieldRun && digestSelection(info);
  if (!fieldRun || selection === undefined) return operation;
  wrapTypes(info.schema);
  // An interceptor may be trying again.
  dropAnswer(context);
  const { type } = operation.settings;
  const format = valueFormat(values, type);
  let execution: Execution | undefined;
  let encodeFailure: { readonly error: unknown } | undefined;

  const recordValue = (emitted: unknown[], call: Call): IdempotencyRecord => {
    // As after a timeout. The client was answered without this result.
    if (fieldRun.stage === 'ended') return format.toRecord(emitted, call);
    const many = emitted.length !== 1;
    try {
      const record = values.encode(call, many ? emitted : emitted[0], type);
      const fits = record.body.length <= call.policy.maxResponseSize;
      return fits ? { ...record, many } : DONE_FOR_NOW;
    } catch (error) {
      encodeFailure = { error };
      return DONE_FOR_NOW;
    }
  };

  const save = async (call: Call, first: IdempotencyRecord, answer?: Part): Promise<void> => {
    if (!execution || invocation.refusal) return;
    const { pendingCommit = Promise.resolve(true) } = execution;
    const record = joinAnswer(first, selection, answer, call.policy.maxResponseSize);
    const write = record && execution.replaceResult(record);
    void pendingCommit.then((stands) => {
      if (stands && encodeFailure && !record) hub.error(call, 'encode', encodeFailure.error);
    });
    if (write && (await settlesWithin(pendingCommit, COMMIT_WAIT))) await write;
  };

  const toRecord = (emitted: unknown[], call: Call): IdempotencyRecord => {
    const record = recordValue(emitted, call);
    // A value such as `true` is its own answer, which spares a write.
    fieldRun.save = async (answer): Promise<void> => {
      if (record.kind !== 'value' || answer !== emitted[0]) await save(call, record, answer);
    };
    return record;
  };

  const fromRecord = (record: KeptRecord, call: Call): unknown[] => {
    const answer = readAnswer(record, selection);
    if (answer === undefined) return format.fromRecord(record, call);
    fieldRun.replay = { answer };
    // What the interceptors are given. Their result gives way to the answer.
    try {
      return format.fromRecord(record, call);
    } catch {
      return [toPlainData(answer)];
    }
  };

  return {
    ...operation,
    run: (given) => operation.run((execution = given)),
    format: { toRecord, fromRecord },
  };
}

/** For a call that has failed. What an exception filter makes of that is not its answer. */
export function dropAnswer(context: ExecutionContext): void {
  const fieldRun = fieldRuns.get(context.getArgByIndex<Info>(3).path);
  if (fieldRun) fieldRun.save = fieldRun.replay = undefined;
}

/**
 * Wraps the mutations of a `GraphQLSchemaHost`. This must precede the first call, since only a wrapper
 * around Nest's resolver sees what the outermost interceptor returns.
 */
export function watchMutations(schemaHost: unknown): void {
  let mutations: Type | undefined;
  try {
    mutations = (schemaHost as { schema: Schema }).schema.getMutationType();
  } catch {
    // It has no schema, as in a gateway.
  }
  for (const field of Object.values(mutations?.getFields() ?? {})) {
    if (!field.resolve || wrapped.has(field)) continue;
    wrapped.add(field);
    field.resolve = wrapMutation(field.resolve);
  }
}

function wrapMutation(resolve: Resolver): Resolver {
  const execute: Resolver = async (source, args, context, info) => {
    const fieldRun: FieldRun = { stage: 'running' };
    fieldRuns.set(info.path, fieldRun);
    let result: unknown;
    try {
      result = await resolve(source, args, context, info);
      if (result instanceof Error) throw result;
    } catch (error) {
      void fieldRun.save?.();
      throw error;
    } finally {
      fieldRun.stage = 'ended';
    }
    const { replay, save } = fieldRun;
    if (replay) return replayPart(replay.answer);
    if (!save) return result;

    let finish!: () => void;
    const saved = new Promise<void>((done) => (finish = done)).then(() => save(recording.answer));
    const recording: Recording = (fieldRun.recording = { pending: 0, saved, finish });
    const put = (part: Part): unknown => (recording.answer = part);
    return recordPart({ recording, context, info }, info.returnType, () => result, put);
  };
  // Apollo's cache control gives every field a resolver to wrap. Other servers may compile theirs away.
  return (source, args, context, info) => {
    const isOutermost = !info.path.prev && !fieldRuns.has(info.path);
    return (info.cacheControl && isOutermost ? execute : resolve)(source, args, context, info);
  };
}

function wrapTypes(schema: Schema): void {
  if (wrapped.has(schema)) return;
  wrapped.add(schema);
  for (const type of Object.values(schema.getTypeMap())) {
    if (type.name.startsWith('__') || BUILT_IN.has(type.name) || wrapped.has(type)) continue;
    wrapped.add(type);
    const { serialize, resolveType, isTypeOf } = type;
    if (isLeaf(type)) {
      type.serialize = (value): unknown =>
        isReplayed(value) ? value.serialized : serialize.call(type, value);
    }
    if (resolveType) {
      type.resolveType = (value, context, info, abstract): unknown =>
        isReplayed(value)
          ? value.__typename
          : keepOpen(info, resolveType(value, context, info, abstract));
    }
    if (isTypeOf) {
      type.isTypeOf = (value, context, info): unknown =>
        isReplayed(value)
          ? value.__typename === type.name
          : keepOpen(info, isTypeOf.call(type, value, context, info));
    }
    if (kindOf(type) !== 'GraphQLObjectType') continue;
    for (const field of Object.values(type.getFields())) {
      field.resolve &&= wrapField(field.resolve);
    }
  }
}

function wrapField(resolve: Resolver): Resolver {
  return (source, args, context, info) => {
    const { prev, key } = info.path;
    if (isReplayed(source)) {
      return replayPart(
        Object.hasOwn(source.fields, key) ? (source.fields[key] as Part) : { error: null },
      );
    }
    const recording = prev && findRecording(prev);
    if (!recording) return resolve(source, args, context, info);
    const { fields } = findPart(recording, prev) as ObjectPart;
    const produce = (): unknown => resolve(source, args, context, info);
    // One resolver may call another with its own `info`. Were both noted, each would wait for the other.
    if (key in fields) return produce();
    fields[key] = { error: null };
    const put = (part: Part): unknown => (fields[key] = part);
    return recordPart({ recording, context, info }, info.returnType, produce, put);
  };
}

interface Scope {
  readonly recording: Recording;
  readonly context: unknown;
  readonly info: Info;
}

/**
 * Notes what a field or a list's item gives, and passes it on. Whatever has no fields below it waits
 * until the answer is stored, so that no client can retry before that.
 */
async function recordPart(
  scope: Scope,
  declared: Type,
  produce: () => unknown,
  put: (part: Part) => unknown,
): Promise<unknown> {
  const { recording } = scope;
  const type = kindOf(declared) === 'GraphQLNonNull' ? declared.ofType : declared;
  let hasFields = false;
  recording.pending++;
  try {
    const value = await produce();
    if (value instanceof Error) throw value;
    if (value === null || value === undefined) put(null);
    else if (isLeaf(type)) put(toLeafPart(type, value));
    else if (kindOf(type) !== 'GraphQLList') {
      const fields = Object.create(null) as ObjectPart['fields'];
      put({ __typename: await findTypeName(scope, type, value), fields });
      hasFields = true;
    } else if (typeof value === 'object' && Symbol.iterator in value) {
      const items = [...(value as Iterable<unknown>)];
      const parts: Part[] = [];
      put(parts);
      hasFields = items.length > 0;
      return items.map((item, index) => {
        const putItem = (part: Part): unknown => (parts[index] = part);
        return recordPart(scope, type.ofType, () => item, putItem);
      });
    } else put({ error: null });
    return value;
  } catch (error) {
    put(toFailedPart(error));
    throw error;
  } finally {
    endPending(recording);
    if (!hasFields) await recording.saved;
  }
}

/** graphql starts the next resolvers in microtasks, so an answer is whole if none has started after those. */
function endPending(recording: Recording): void {
  if (--recording.pending > 0) return;
  setImmediate(() => recording.pending === 0 && recording.finish());
}

/** An answer is not whole while graphql waits to learn the type of an object in it. */
function keepOpen(info: Info, result: unknown): unknown {
  const recording = typeof result === 'object' && findRecording(info.path);
  if (!recording) return result;
  recording.pending++;
  return Promise.resolve(result).finally(() => endPending(recording));
}

function findRecording(path: Path): Recording | undefined {
  return path.prev ? findRecording(path.prev) : fieldRuns.get(path)?.recording;
}

function findPart(recording: Recording, { prev, key }: Path): Part | undefined {
  if (!prev) return recording.answer;
  const parent = findPart(recording, prev) as Part[] | ObjectPart;
  return Array.isArray(parent) ? parent[key as number] : parent.fields[key];
}

/** In the order in which graphql asks. */
async function findTypeName({ context, info }: Scope, type: Type, value: object): Promise<unknown> {
  if (kindOf(type) === 'GraphQLObjectType') return type.name;
  if (type.resolveType) return type.resolveType(value, context, info, type);
  const { __typename } = value as Partial<ObjectPart>;
  if (typeof __typename === 'string') return __typename;
  const possible = info.schema.getPossibleTypes(type);
  const verdicts = await Promise.all(possible.map((each) => each.isTypeOf?.(value, context, info)));
  return possible[verdicts.findIndex(Boolean)]?.name;
}

function toLeafPart(type: Type, value: unknown): Part {
  const serialized = type.serialize(value);
  return BUILT_IN.has(type.name) ? (serialized as Part) : { serialized };
}

/**
 * An app may hide an error's message by its class or its properties, which a replay would lack.
 * So only an error that is no more than its message and its extensions is kept.
 */
function toFailedPart(error: unknown): FailedPart {
  if (!(error instanceof Error)) return { error: null };
  const { message, extensions, originalError } = error as Error & Record<string, unknown>;
  const isBare =
    error.constructor.name === 'GraphQLError'
      ? !originalError
      : error.constructor === Error && Object.keys(error).every((key) => key === 'extensions');
  return { error: isBare && !error.cause ? { message, extensions } : null };
}

/** What a resolver returns on a replay. graphql throws an error that it is given. */
function replayPart(part: Part): unknown {
  if (typeof part !== 'object' || part === null) return part;
  if (Array.isArray(part)) return part.map(replayPart);
  if ('error' in part) {
    return part.error
      ? Object.assign(new Error(part.error.message), { extensions: part.error.extensions })
      : toGraphqlError(refuse.resultUnavailable());
  }
  replayed.add(part);
  return part;
}

function toPlainData(part: Part): unknown {
  if (typeof part !== 'object' || part === null) return part;
  if (Array.isArray(part)) return part.map(toPlainData);
  if (!('fields' in part)) return 'serialized' in part ? structuredClone(part.serialized) : null;
  const fields = Object.entries(part.fields).map(([alias, field]) => [alias, toPlainData(field)]);
  return { __typename: part.__typename, ...Object.fromEntries(fields) };
}

/**
 * The record that holds an answer, and the value too if both fit. A release that knows no answers
 * replays the value of the first form, and refuses the second.
 */
function joinAnswer(
  first: IdempotencyRecord,
  selection: string,
  answer: Part | undefined,
  limit: number,
): KeptRecord | undefined {
  let text: string;
  let body: Buffer;
  try {
    text = JSON.stringify(answer);
    body = Buffer.from(text);
  } catch {
    // There is no answer, or a scalar in it has no JSON form.
    return undefined;
  }
  if (first.kind === 'value' && first.body.length + body.length <= limit) {
    return { ...first, head: { status: 200, headers: { selection, answer: text } } };
  }
  const head = { status: 200, headers: { selection } };
  return body.length <= limit ? { kind: 'response', head, body } : undefined;
}

function readAnswer({ kind, head, body }: KeptRecord, selection: string): Part | undefined {
  if (head?.headers.selection !== selection) return undefined;
  try {
    return JSON.parse(String(kind === 'response' ? body : head.headers.answer)) as Part;
  } catch {
    throw refuse.unreadable('it is damaged');
  }
}

/**
 * Stands for all that a client asks of the field's result: its selection, with the fragments and the
 * variables that this uses. Undefined if a variable cannot be compared.
 */
function digestSelection(info: Info): string | undefined {
  const fragments = new Set<string>();
  const variables = new Set<string>();
  const print = (node: unknown): string =>
    JSON.stringify(node, (key, child?: { kind?: string; name: { value: string } }) => {
      if (child?.kind === 'FragmentSpread') fragments.add(child.name.value);
      if (child?.kind === 'Variable') variables.add(child.name.value);
      return key === 'loc' ? undefined : child;
    });
  const texts = info.fieldNodes.map((node) => print([node.selectionSet, node.directives]));
  // This loop also reaches the fragments that it adds.
  for (const name of fragments) texts.push(print(info.fragments[name]));
  try {
    const values = Array.from(variables, (name) => ({ [name]: info.variableValues[name] }));
    return digest(JSON.stringify([info.fieldName, texts, values], refuseHiddenState));
  } catch {
    return undefined;
  }
}

function refuseHiddenState(_key: string, value: unknown): unknown {
  if (typeof value === 'bigint') return String(value);
  if (typeof value !== 'object' || !value || Array.isArray(value) || isPlainObject(value)) {
    return value;
  }
  throw new TypeError('JSON may not show all of this value.');
}

function isReplayed(value: unknown): value is ObjectPart & LeafPart {
  return replayed.has(value as object);
}

function isLeaf(type: Type): boolean {
  return kindOf(type) === 'GraphQLScalarType' || kindOf(type) === 'GraphQLEnumType';
}

function kindOf(type: Type): string {
  return type[Symbol.toStringTag];
}

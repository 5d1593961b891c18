import { ownerOf, type Call } from '../engine/call.js';
import type { Class, Codec } from '../engine/values.js';
import type { Loss } from './losses.js';

/** What would be lost, where, and what to change. */
export function describeLoss(call: Call, loss: Loss, codec: Codec, type?: Class): string {
  const { kind, className, path, holder } = loss;
  const start = `A result of ${ownerOf(call)} holds`;
  const where = `at ${path}${holder ? ` (in ${holder})` : ''}`;
  const instance = `${start} an instance of ${className} ${where}`;
  switch (kind) {
    case 'class':
      return `${instance}, which would replay as plain data that no serializer filters. ${howToName(call, loss, codec, type)}`;
    case 'promise':
      return `${instance}, a promise whose value would not be replayed. Await it, or leave it out.`;
    case 'state':
      return `${instance}, which cannot be revived because its class is built in, extends one that is, or has #private members. Return plain data in its place.`;
    case 'field':
      return `${start} a field of ${className} ${where}, which a replay would lack: functions, hidden fields and fields added to a built-in are not kept. Return plain data in its place.`;
  }
}

function howToName({ step }: Call, { className, path }: Loss, codec: Codec, type?: Class): string {
  const list = 'it in jsonCodec({ classes }).';
  if (type) return `The type is ${type.name}, so list ${list}`;
  if (!codec.classes && path !== 'result' && path !== 'result[]') {
    return `With this codec, type: ${className} does not reach that deep, so list ${list}`;
  }
  return step === undefined
    ? `Set type: ${className}, or list ${list}`
    : `Set the step's type, as in step(${JSON.stringify(step)}, fn, { type: ${className} }), or list ${list}`;
}

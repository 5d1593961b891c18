import type { ResponseAdapter } from '../response/response-adapter.js';
import type { FastifyReply } from './fastify.adapter.js';
import { FastifyAdapter } from './fastify.adapter.js';
import { NodeAdapter, type NodeResponse } from './node.adapter.js';

export function createAdapter(response: object): ResponseAdapter {
  return 'hijack' in response
    ? new FastifyAdapter(response as FastifyReply)
    : new NodeAdapter(response as NodeResponse);
}
